import copy
import json
import random
import re
from functools import partial

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from hf_ext.data.conversation import conversation_from, messages_from
from hf_ext.data.read.row import RowError
from hf_ext.data.spans import Renderer
from hf_ext.system.errors import UserError
from tests.data.rows import TEMPLATES, advice, assistant, trained, user

NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
# GLM writes nothing after its last answer, and the others take images and so want content in parts.
REFUSED = re.compile(r"glm(?!.*training)|idefics|llava|smolvlm(?!_v2)")
FAMILIES = {
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "llama3_2": "<|eot_id|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "gemma": "<end_of_turn>",
    "gemma3": "<end_of_turn>",
    "mistral": "</s>",
    "mistral_7b_v0_3": "</s>",
    "mistral_nemo": "</s>",
    "phi3": "<|end|>",
    "phi4": "<|im_end|>",
    "phi4_mini": "<|end|>",
    "smollm2": "<|im_end|>",
    "smollm3": "<|im_end|>",
}
AWKWARD = [" ", "\n", "\n\n", "😀", "é", "e\u0301", "red", "{0}", "\\n", "assistant\n", "[/INST]", "<|im_start|>user"]
CALL = {"id": "1", "function": {"name": "look_up", "arguments": {"city": "OSLO"}}}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "d"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "DESCRIBED", "parameters": PARAMETERS}}]


def with_template(tokenizer, name):
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
    return tokenizer


def render(renderer, messages, tools=None):
    rendered = renderer.render(conversation_from(messages_from(messages), tools=tools))
    return rendered, [rendered.text[start:end] for start, end in rendered.spans]


@pytest.fixture(scope="module")
def sentencepiece():
    """Like Llama 2's and Mistral's: spaces join the next word, and bytes stand in for unknown characters."""
    bpe = Tokenizer(models.BPE(byte_fallback=True))
    bpe.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    bpe.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    bpe.train_from_iterator(["a red hi Answer:"], trainers.BpeTrainer(special_tokens=fallback, show_progress=False))
    bpe = Tokenizer.from_str(re.sub(r'"added_tokens":\[.*?\]', '"added_tokens":[]', bpe.to_str(), count=1))
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="</s>")


@pytest.mark.parametrize("name", NAMES)
def test_every_template_gives_the_right_spans_or_a_refusal(name, tokenizer):
    with_template(tokenizer, name)
    if REFUSED.match(name):
        with pytest.raises(UserError, match='chat template .* Set "chat_template"'):
            Renderer(tokenizer)
        return
    renderer = Renderer(tokenizer)
    chat = [user("QUESTION1"), assistant("ANSWER1"), user("QUESTION2"), assistant("ANSWER2")]

    def written(**variables):
        apply = partial(tokenizer.apply_chat_template, tokenize=False, **variables)
        return apply(chat), [apply(chat[:n], add_generation_prompt=True) for n in (1, 3)]

    try:
        rendered, spans = render(renderer, chat)
    except RowError as refusal:
        text, prompts = written()
        assert "after the prompt that generation gets" in str(refusal) and not all(map(text.startswith, prompts))
        return
    text, prompts = written(**json.loads(rendered.variables))
    assert rendered.text == text
    # The space after Mistral's header joins the answer's first token.
    assert [text[:start].rstrip(" ") for start, _ in rendered.spans] == [prompt.rstrip(" ") for prompt in prompts]
    for number, span in enumerate(spans, 1):
        assert re.fullmatch(rf"[^A-Z]*ANSWER{number}\s*(<[^<>]+>)+", span)
        assert not re.search(r"assistant|model\n", span.partition("ANSWER")[0])
    if re.search(r"{%-? *generation", tokenizer.chat_template):  # TRL's own marks, where it has them.
        theirs = tokenizer.apply_chat_template(chat, return_assistant_tokens_mask=True)
        marked = tokenizer.decode([i for i, on in zip(theirs.input_ids, theirs.assistant_masks, strict=True) if on])
        assert all(span[span.index("ANSWER") :] in marked for span in spans)

    reasoned = [user("QUESTION"), assistant("ANSWER", reasoning_content="REASON")]
    try:
        rendered, (span,) = render(renderer, reasoned)
        assert rendered.text.count("REASON") == span.count("REASON") == 1 and "QUESTION" not in span
    except RowError:
        text = tokenizer.apply_chat_template(reasoned, tokenize=False)
        prompt = tokenizer.apply_chat_template(reasoned[:1], add_generation_prompt=True, tokenize=False)
        assert "REASON" not in text or not text.startswith(prompt)

    result = {"role": "tool", "name": "look_up", "tool_call_id": "1", "content": "RESULT"}
    calling = [user("QUESTION"), assistant(None, tool_calls=[CALL]), result, assistant("ANSWER")]
    for messages, tools in [(calling, TOOLS), ([{"role": "system", "content": "SYSTEM"}, *chat], None)]:
        try:
            rendered, spans = render(renderer, messages, tools)
        except RowError as refusal:
            assert "the chat template cannot" in str(refusal)
            assert not re.match(r"llama3_[12]$|qwen2_5$|qwen3", name)
            continue
        assert not re.search("QUESTION|RESULT|SYSTEM|DESCRIBED", "".join(spans))
        assert re.search("look_up.*OSLO" if tools else "ANSWER1", spans[0], re.DOTALL) and "ANSWER" in spans[1]
        assert all(word in rendered.text for word in (["RESULT", "DESCRIBED"] if tools else ["SYSTEM"]))


@pytest.mark.parametrize("vocabulary", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("name", FAMILIES)
def test_awkward_text_gets_the_right_mask(name, vocabulary, tokenizer, sentencepiece, write, prepare):
    end = FAMILIES[name]
    tokenizer = with_template(tokenizer if vocabulary == "bytes" else copy.deepcopy(sentencepiece), name)
    tokenizer.add_tokens([end], special_tokens=True)
    rng = random.Random(name)

    def text():
        return "".join(rng.sample(["red", *rng.choices([*AWKWARD, end], k=4)], 5))

    chats = []
    for _ in range(30):
        questions = [text() for _ in range(rng.randint(1, 3))]
        chats.append([turn for q in questions for turn in (user(q), assistant(rng.choice([q, text()])))])
        if rng.random() < 0.5:  # A key that no template reads takes the row from the layouts to the markers.
            chats[-1][0]["note"] = "x"
    prepared = prepare(write([{"messages": chat} for chat in chats]), tokenizer=tokenizer)
    assert prepared.stop_token_ids == [tokenizer.convert_tokens_to_ids(end)]
    for chat, row in zip(chats, prepared.train, strict=True):
        assert row["input_ids"] == tokenizer.apply_chat_template(chat)["input_ids"]
        runs = [run.removeprefix("<think>\n\n</think>") for run in trained(tokenizer, row)]
        assert all(run.endswith(end) for run in runs)
        assert [run.removesuffix(end).strip() for run in runs] == [turn["content"].strip() for turn in chat[1::2]]


def test_a_token_that_joins_the_headers_space_to_the_answer_is_trained(sentencepiece, write, prepare):
    template = (
        "{% for m in messages %}{{ m.content + ' ' if m.role == 'user' else 'Answer: ' + m.content + eos_token }}"
    )
    tokenizer = copy.deepcopy(sentencepiece)
    path = write([{"question": "a", "answer": "hi"}])
    row = prepare(path, tokenizer=tokenizer, chat_template=write(template + "{% endfor %}", "t.jinja")).train[0]
    assert tokenizer.convert_ids_to_tokens([label for label in row["labels"] if label != -100]) == ["▁hi", "</s>"]


@pytest.mark.parametrize("template", ["llama3", "chatml", "alpaca", None])
def test_there_is_one_bos(template, tokenizer, write, prepare):
    with_template(tokenizer, "llama3")
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
    rows = [{"question": "Q", "answer": "A"}] if template else [{"text": "red"}, {"text": "<s>red"}]
    for row in prepare(write(rows), chat_template=None if template == "llama3" else template).train:
        assert row["input_ids"][0] == bos and row["input_ids"].count(bos) == 1


@pytest.mark.parametrize("inline", [True, False])
def test_earlier_reasoning_that_the_template_removes_is_counted(inline, tokenizer, write, prepare):
    def turn(n):
        return (
            assistant(f"<think>\nR{n}\n</think>\n\nA{n}") if inline else assistant(f"A{n}", reasoning_content=f"R{n}")
        )

    with_template(tokenizer, "qwen3")
    prepared = prepare(write([{"messages": [message for n in range(3) for message in (user("Q"), turn(n))]}]))
    expected = ["A0<|im_end|>", "A1<|im_end|>", "<think>\nR2\n</think>\n\nA2<|im_end|>"]
    assert trained(tokenizer, prepared.train[0]) == expected
    assert prepared.summary.sources[0].reasoning_removed == 2
    assert "reasoning the template removes: 2" in prepared.summary.notes[-1]


def test_a_switch_in_the_system_message_may_be_consumed_by_the_template(tokenizer):
    renderer = Renderer(with_template(tokenizer, "smollm3"))
    _, spans = render(renderer, [{"role": "system", "content": "Be brief. /no_think"}, user("Q"), assistant("A")])
    assert spans == ["A<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "messages", "lost"),
    [
        ("smollm3", [user("Q"), assistant("", tool_calls=[CALL])], "tool call of message 2"),
        ("llama3_1", [user("Q"), assistant("Looking.", tool_calls=[CALL])], "text of message 2"),
        ("phi3", [user("Q"), {"role": "tool", "content": "R"}, assistant("A")], r"text of message 2 \(tool\)"),
        ("mistral_nemo", [{"role": "system", "content": "S"}, user("Q"), assistant("A")], r"message 1 \(system\)"),
        ("deepseek_r1_distill", [user("Q"), assistant("<think>R</think>A")], "reasoning of message 2"),
        ("qwen3", [user("Q"), assistant("Hi <think>R</think>A"), user("Q"), assistant("A")], "text of message 2"),
    ],
)
def test_what_a_template_would_leave_out_is_an_error(name, messages, lost, tokenizer, write, prepare):
    with_template(tokenizer, name)
    with pytest.raises(UserError, match=f"rows.jsonl line 1: the chat template cannot show .*{lost}"):
        prepare(write([{"messages": messages}]))


@pytest.mark.parametrize(
    ("name", "advised"), [("gemma", "gemma3"), ("mistral_7b_v0_3", "mistral"), ("mistral_nemo", "mistral")]
)
def test_a_refused_system_message_names_a_template_that_shows_it(name, advised, tokenizer, write, prepare):
    with_template(tokenizer, name)
    path = write([{"system_prompt": "SYSTEM", "question": "Q", "response": "A"}])
    with pytest.raises(UserError, match=r"line 1: .* message 1 \(system\)") as refusal:
        prepare(path)
    assert advice(refusal.value) == [{"chat_template": advised}]
    row = prepare(path, chat_template=advised).train[0]
    assert "SYSTEM\n\nQ" in tokenizer.decode(row["input_ids"])
    assert [run.strip() for run in trained(tokenizer, row)] == ["A<end_of_turn>" if name == "gemma" else "A</s>"]


def test_a_system_message_is_not_blamed_for_another_fault_nor_missed_when_it_is_empty(tokenizer):
    renderer = Renderer(with_template(tokenizer, "mistral_nemo"))
    with pytest.raises(RowError, match="must alternate"):
        render(renderer, [{"role": "system", "content": "S"}, user("Q"), user("Q"), assistant("A")])
    assert render(renderer, [{"role": "system", "content": ""}, user("Q"), assistant("A")])[1] == ["A</s>"]


@pytest.mark.parametrize(
    ("answer", "advised", "shown"),
    [(assistant("", tool_calls=[CALL]), "qwen2_5", "OSLO"), (assistant("A", thinking="WHY"), "qwen3", "WHY")],
)
def test_a_refused_call_or_reasoning_names_a_template_that_shows_it(answer, advised, shown, tokenizer, write, prepare):
    path = write([{"messages": [user("Q"), answer]}])
    with pytest.raises(UserError, match=f'"chat_template": "{advised}"'):
        prepare(path)
    assert shown in trained(tokenizer, prepare(path, chat_template=advised).train[0])[0]


def test_gpt_oss_trains_the_thinking_field(tokenizer):
    chat = [user("Q"), assistant("A", thinking="WHY")]
    rendered, spans = render(Renderer(with_template(tokenizer, "gptoss")), chat)
    assert rendered.text == tokenizer.apply_chat_template(chat, tokenize=False)
    final = "<|start|>assistant<|channel|>final<|message|>A<|return|>"
    assert spans == [f"<|channel|>analysis<|message|>WHY<|end|>{final}"]
