import datetime
import json
import re
import zipfile

import openpyxl
import pytest

from hf_ext.data.read.workbook import MAX_UNPACKED_BYTES
from hf_ext.system.errors import UserError
from tests.data.rows import answers

HEADER = ["question", "answer"]


@pytest.fixture
def save(tmp_path):
    def save(rows, edit=lambda sheet: None, **others):
        book = openpyxl.Workbook()
        for sheet, own in [(book.active, rows), *((book.create_sheet(name), own) for name, own in others.items())]:
            for row in own:
                sheet.append(row)
        edit(book.active)
        book.save(tmp_path / "a.xlsx")
        return str(tmp_path / "a.xlsx")

    return save


def test_cells_are_read_as_people_see_them(save, prepare, tokenizer):
    cells = [
        *[(7, "7"), (0, "0"), (7.5, "7.5"), (1 / 3, "0.333333333333333"), (1e-5, "0.00001"), (10**15, "1" + "0" * 15)],
        *[(True, "TRUE"), (False, "FALSE"), ("007", "007"), ("NA", "NA"), ("a_x000D_\nb", "a\nb")],
        (datetime.date(2024, 1, 5), "2024-01-05"),
        (datetime.datetime(2024, 1, 5, 3, 4), "2024-01-05 03:04:00"),
        (datetime.timedelta(hours=30), "30:00:00"),
    ]
    path = save([HEADER, *(["q", value] for value, _ in cells)])
    assert answers(tokenizer, prepare(path).train) == [shown for _, shown in cells]


def test_a_formula_gives_its_saved_value(save, prepare, tokenizer, tmp_path):
    with zipfile.ZipFile(save([HEADER, ["q", "=3+4"]])) as old, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb"</f><v ?/>|</f><v></v>", b"</f><v>7</v>", old.read(name)))
    assert answers(tokenizer, prepare(str(tmp_path / "b.xlsx")).train) == ["7"]


def test_titles_gaps_merges_and_errors_are_read_by_their_place_in_the_sheet(save, prepare, tokenizer):
    def edit(sheet):
        for cells in ("B2:C2", "C5:C7"):
            sheet.merge_cells(cells)
        sheet["XFD1048576"].number_format = "0%"

    rows = [[], ["Week 2"], [], HEADER, ["q", "a"], ["r"], [], ["s", "#N/A"], ["t", "b", None, "ask Ann"]]
    prepared = prepare(save([[None, *row] for row in rows], edit))
    assert answers(tokenizer, prepared.train) == ["a", "a", "b"]
    assert prepared.summary.sources[0].dropped_at == ["a.xlsx row 8"]
    notes = " ".join(prepared.summary.notes)
    assert "the header is row 4" in notes and "#N/A in row 8" in notes and '"column 5"' in notes


def test_of_several_sheets_one_must_be_named(save, prepare, tokenizer):
    path = save([], Notes=[HEADER, ["q", "a"]], More=[HEADER, ["q", "b"]])
    for source in (path, {"path": path, "sheet": "Other"}):
        with pytest.raises(UserError, match="has the sheets .*Notes, More") as refusal:
            prepare(source)
        if source is path:
            first = prepare(json.loads(re.search("{.*}", str(refusal.value))[0]))
    second = prepare({"path": path, "sheet": "More"})
    assert (answers(tokenizer, first.train), answers(tokenizer, second.train)) == (["a"], ["b"])
    assert first.fingerprint != second.fingerprint


def test_a_hidden_sheet_and_one_of_notes_are_named_and_not_read(save, prepare, tokenizer):
    def hide(sheet):
        sheet.parent["Old"].sheet_state = "hidden"

    prepared = prepare(save([["Exported today"]], hide, Old=[HEADER, ["q", "b"]], New=[HEADER, ["q", "a"]]))
    assert answers(tokenizer, prepared.train) == ["a"] and "notes: Sheet, Old" in prepared.summary.notes[0]


@pytest.mark.parametrize("cell", ["CA1000000", "XFD1048576"])
def test_a_sheet_that_is_huge_and_nearly_empty_is_refused(cell, save, prepare):
    with pytest.raises(UserError, match="past the limit of 20,000,000 cells"):
        prepare(save([HEADER, ["q", "a"]], lambda sheet: sheet.__setitem__(cell, " ")))


def test_a_workbook_that_unpacks_past_the_limit_is_refused(save, prepare):
    path = save([HEADER, ["q", "a"]])
    archive = zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1)
    with archive, archive.open("xl/worksheets/sheet2.xml", "w") as part:
        for _ in range(100):
            part.write(b" " * (MAX_UNPACKED_BYTES // 100))
    with pytest.raises(UserError, match="unpacks past the limit of 500 MB"):
        prepare(path)


@pytest.mark.parametrize("rows", [[], [HEADER]])
def test_a_workbook_without_rows_is_refused(rows, save, prepare):
    with pytest.raises(UserError, match="no rows"):
        prepare(save(rows))
