import csv
import gzip
import io
import json
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_ext.data.read import json_rows as read_json
from hf_ext.data.read.row import MAX_ROW_CHARS
from hf_ext.data.read.sources import DataFile
from hf_ext.recipe.fields import Source
from hf_ext.system.errors import UserError
from tests.data.rows import answers, pairs, tokens

TEXTS = ["NA", "None", "null", "007", "TRUE", "2024-01-05", "1.50", 'a, "b"; c\td', "two\nlines", " é😀\u2028 "]
ROWS = [{"question": f"q {i}", "answer": text} for i, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "answer")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in ROWS)])
    return out.getvalue()


def arrow(writer):
    sink, rows = pa.BufferOutputStream(), pa.Table.from_pylist(ROWS)
    with writer(sink, rows.schema) as opened:
        opened.write_table(rows)
    return sink.getvalue().to_pybytes()


SAVED = {
    "clean.jsonl": JSONL,
    "bom and crlf.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "blank lines.jsonl": "\n" + JSONL.replace("\n", "\n  \n"),
    "lines.json": JSONL,
    "data [v2].jsonl": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "one line.JSON": json.dumps(ROWS),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "packed.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "capitals.jsonl": [{" Question": row["question"], "ANSWER ": row["answer"]} for row in ROWS],
    "unused.jsonl": [{**row, "id": [None, 1, "x", [2], {}][i % 5]} for i, row in enumerate(ROWS)],
    "clean.csv": table(),
    "excel.csv": "\ufeff" + table(";").replace("\n", "\r\n") + ";\r\n",
    "tabs.csv": table("\t"),
    "tabs.tsv": table("\t"),
    "unicode.csv": table("\t").encode("utf-16"),
    "big-endian.jsonl.zst": pa.compress(("\ufeff" + JSONL).encode("utf-16-be"), "zstd", asbytes=True),
    "wide.jsonl": JSONL.encode("utf-32"),
    "title.csv": "Support answers, week 2, final\n,\n" + table(),
    "joined.csv": table().replace("q 3,", "question,answer\nq 3,"),
    "hint.csv": "sep=;\n" + table(";"),
    "capitals.csv": table(header=("Question ", " Answer")),
    "rows.parquet": arrow(pq.ParquetWriter),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.arrow": arrow(pa.ipc.new_file),
}


@pytest.mark.parametrize("name", SAVED)
def test_text_reaches_the_tokenizer_as_written_however_the_file_was_saved(name, write, prepare, tokenizer):
    train = prepare(write(SAVED[name], name)).train
    assert answers(tokenizer, train) == TEXTS
    assert tokens(train) == tokens(prepare(write(ROWS)).train)


def test_a_number_as_an_answer_is_its_spelling(write, prepare, tokenizer):
    numbers = ["7", "1.50", "1e3", "0", "true", "12345678901234567890123"]
    path = write("".join(f'{{"question": "q", "answer": {number}}}\n' for number in numbers))
    assert answers(tokenizer, prepare(path).train) == numbers


def test_a_key_that_is_repeated_with_one_value_is_harmless(write, prepare, tokenizer):
    path = write('{"question": "q", "answer": "a", "score": NaN, "answer": "a"}')
    assert answers(tokenizer, prepare(path).train) == ["a"]


@pytest.mark.parametrize("nested", [False, True])
def test_a_float32_answer_is_the_number_that_was_stored(nested, prepare, tokenizer, tmp_path):
    numbers = ["0.1", "2.675", "16777216.0", "1e-07"]
    columns = {"question": pa.array(["q"] * 4), "answer": pa.array(map(float, numbers), pa.float32())}
    if nested:
        turn = pa.struct({"role": pa.string(), "content": pa.float32()})
        chats = [[{"role": "user", "content": 1}, {"role": "assistant", "content": float(n)}] for n in numbers]
        columns = {"messages": pa.array(chats, pa.list_(turn))}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert answers(tokenizer, prepare(str(tmp_path / "a.parquet")).train) == numbers


@pytest.mark.parametrize(
    "content",
    [
        'question, answer\n"Is it 1,000?", "1,000"\nq, a\n',
        'id, question, answer\n1, Is it?,"1,000"\n2, q, a\n',
        'question,answer,"Notes\n(optional)"\n"Is it 1,000?","1,000",\nq,a,n\n',
    ],
)
def test_a_header_may_be_spaced_or_wrapped(content, write, prepare, tokenizer):
    assert answers(tokenizer, prepare(write(content, "a.csv")).train) == ["1,000", "a"]


def test_lines_above_the_header_are_reported(write, prepare):
    assert "the header is line 3" in prepare(write(SAVED["title.csv"], "a.csv")).summary.notes[0]


GOOD = '{"question": "q", "answer": "a"}\n'
BROKEN = [
    ("a.jsonl", GOOD + '{"question": "q", "answer": \n' + GOOD, "line 2: the row is not valid JSON"),
    ("a.jsonl", GOOD + "\n" + GOOD[:20], "line 3: the row is not valid JSON"),
    ("a.jsonl", GOOD + GOOD[:-2] + ', "answer": "b"}', 'line 2: an object has two values for "answer"'),
    ("a.jsonl", '{"messages": [{"role": "user", "content": "q", "role": "assistant"}]}', 'two values for "role"'),
    ("a.jsonl", GOOD + "hello\n", "line 2: a row must be a JSON object"),
    ("a.jsonl", GOOD + '{"question": "q"}\n', 'line 2: the row has no "answer"'),
    ("a.jsonl", GOOD + '{"question": "q", "answer": "\\ud83d"}\n', "line 2: .* half of a character"),
    ("a.jsonl", GOOD + '{"question": "q", "answer": ["a"]}\n', "line 2: the completion is a list"),
    ("a.jsonl", GOOD.encode() * 2 + '{"question": "é"}'.encode("cp1252"), "line 3: the text is not UTF-8"),
    ("a.jsonl", GOOD + '{"x": ' + "[" * 200 + "]" * 200 + "}", "line 2: .* limit of 100 levels"),
    ("a.jsonl", '{"x": ' + "[" * 100_000, "line 1: .* limit of 100 levels"),
    ("a.json", "[\n" + GOOD + GOOD + "]", "line 3: .* comma is missing"),
    ("a.json", "[\n" + GOOD, "line 3: the file ends before its list"),
    ("a.json", "[]", "line 1: the file has no rows"),
    ("a.jsonl", "", "line 1: the file has no rows"),
    ("a.csv", "question,answer\n", "line 1: the file has no rows"),
    ("a.csv", '""\n""\n', "line 1: the file has no rows"),
    ("a.csv", 'question,answer,"a\nnote"\nq,a,n\nq\n', "line 4: the header has 3 cells and this row has 1"),
    ("a.txt", "\n", "line 1: the file has no rows"),
    ("a.csv", 'question,answer\nq,"a\nb"\nq,a,b\n', "line 4: the header has 2 cells and this row has 3"),
    ("a.csv", "question,answer\nq\n", "line 2: the header has 2 cells and this row has 1"),
    ("a.csv", 'question,answer\nq,"a\nq,b\n', "line 2: broken quotes"),
    ("a.csv", "question,answer,answer\nq,a,b\n", "line 2: the columns .* could each be the completion"),
    ("a.csv", "question,answer\nq,a\n".encode("utf-16")[:-1], "damaged"),
    ("a.tsv", 'question\tanswer\nSaid?\t"Hello\nHow big?\tIt is 12"\nWho?\tMe\n', "line 2: a quote joins 2 lines"),
    ("a.tsv", 'question\tanswer\nq\t"a\n\nq\tb\nq\t12"\n', "line 2: a quote joins 3 lines"),
    ("a.csv", 'title,prompt,kind\nHaiku,"Write.\nBe short.",text\nLogo,Draw.,image\n', '"title", "prompt", "kind"'),
    ("a.txt", b"one\ntwo \xff\n", "line 2: the text is not UTF-8"),
    ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-9], "damaged"),
    ("a.jsonl.zst", b"not packed", "damaged"),
    ("a.parquet", b"version https://git-lfs", "damaged"),
    ("a.csv", "kind,body\ntext,hello\ntext,bye\n", '"kind", "body" make no known shape'),
    ("a.jsonl", '{"input": "I", "output": "A"}\n{"instruction": "Q", "output": "A"}', 'line 1: .* no "instruction"'),
    ("a.xlsx", b"PK", "damaged"),
    ("a.docx", b"PK", "unknown file type"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_file_is_refused_with_its_name_and_line(name, content, message, write, prepare):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        prepare(write(content, name))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_row_past_the_size_limit_is_refused(name, write, prepare):
    long = "a" * (MAX_ROW_CHARS + 1)
    with pytest.raises(UserError, match="line 2: the row is longer than the limit"):
        prepare(write(f"text\n{long}" if name == "a.csv" else f'{{"text": "a"}}\n{{"text": "{long}"}}', name))


@pytest.mark.parametrize("seed", range(3))
def test_json_is_read_alike_wherever_the_blocks_end(seed, monkeypatch):
    rng = random.Random(seed)
    values = [None, True, False, -1.5e-7, "😀\n" * 9, [[], {}], 12345, float("-inf")]
    rows = [{**row, "x": rng.choices(values, k=rng.randint(0, 5))} for row in pairs(200)]
    monkeypatch.setattr(read_json, "JSON_BLOCK_CHARS", rng.randint(1, 50))
    lines = read("a.jsonl", "\n".join(map(json.dumps, rows)))
    assert [(row.place, row.values) for row in lines] == [(f"a.jsonl line {i}", row) for i, row in enumerate(rows, 1)]
    assert [row.values for row in read("a.json", json.dumps(rows, indent=1))] == rows


def read(name, text):
    file = DataFile(name, lambda: io.BufferedReader(io.BytesIO(text.encode())), "")
    return list(file.rows(Source(path=name), bool, []))


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize(
    "answer",
    [
        "Try these:\n| Problem | Solution | Time |\n|---|---|---|\nThen call us.",
        "| Problem | Solution | Time |",
        'A "table":\nprompt,completion,system\n' + "more\n" * 40,
        "def f():\n\treturn 1",
    ],
)
def test_text_in_a_cell_is_never_the_header(answer, delimiter, write, prepare, tokenizer):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([["question", "answer"], ["q", "a"], ["r", answer], ["s", "b"]])
    assert answers(tokenizer, prepare(write(out.getvalue(), "a.csv")).train) == ["a", answer, "b"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_the_advice_on_an_encoding_works_when_pasted(encoding, write, prepare, tokenizer):
    path = write("question,answer\nq,café\n".encode(encoding), "a.csv")
    with pytest.raises(UserError, match="the text is not UTF-8") as refusal:
        prepare(path)
    assert answers(tokenizer, prepare(json.loads(re.search("{.*}", str(refusal.value))[0])).train) == ["café"]


def test_an_encoding_is_part_of_the_fingerprint_and_must_exist(write, prepare):
    path = write(pairs(2))
    assert len({prepare({"path": path, "encoding": name}).fingerprint for name in (None, "cp1252", "cp1251")}) == 3
    with pytest.raises(UserError, match='"base64" is no encoding'):
        prepare({"path": path, "encoding": "base64"})


@pytest.mark.parametrize(
    "content", [table("\t"), table("\t").encode("utf-16"), "Week 2\n\n" + table(), JSONL, json.dumps(ROWS, indent=2)]
)
def test_rows_saved_as_txt_are_never_a_document_unless_the_recipe_says_so(content, write, prepare, tokenizer):
    path = write(content, "a.txt")
    with pytest.raises(UserError, match='a.txt holds .* "columns": {}'):
        prepare(path)
    for keys in ({"columns": {}}, {"columns": {"prompt": "question"}}, {"dataset_format": "question_answer"}):
        assert answers(tokenizer, prepare(path, **keys).train) == TEXTS
    assert len(prepare(path, dataset_format="text").train) == 1


@pytest.mark.parametrize(
    "text",
    ["Text, they say, is cheap.\nSo it is.\n", "\tOnce, there was.\n\tThen, no more.\n", "[1] A note\n", "{a} b"],
)
def test_prose_is_a_document(text, write, prepare, tokenizer):
    assert prepare(write(text, "a.txt")).train["input_ids"] == [[*tokenizer(text)["input_ids"], 2]]


def test_chinese_is_handed_on_in_pieces_that_end_before_a_stop(monkeypatch):
    monkeypatch.setattr("hf_ext.data.read.formats.TEXT_PIECE_CHARS", 100)
    text = "今天的天气很好，我们出去走走。" * 30
    pieces = [row.values["text"] for row in read("a.md", text)]
    assert "".join(pieces) == text and {piece[0] for piece in pieces[1:]} == set("，。")
