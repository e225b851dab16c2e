"""Which files of a folder or a glob are read."""

import json
import re
from pathlib import Path

import datasets
import pytest

from hf_ext.data.read.sources import find_files
from hf_ext.recipe.fields import Source
from hf_ext.system.errors import UserError
from tests.data.rows import pairs


@pytest.fixture
def find(write, tmp_path):
    """Makes the files, and gives the names that are read and the notes."""

    def find(names, pattern="", **keys):
        for name in names:
            write(pairs(1, name), f"set/{name}")
        source, notes = Source(path=str(tmp_path / "set" / pattern), **keys), []
        files = find_files(source, for_eval=False, streaming=False, cache_dir=None, root=tmp_path, notes=notes)
        return [file.name for file in files], " ".join(notes)

    return find


TITLES = "blood_test_results Val_d_Isere how-to-test dev-setup setup evaluation-policy license dev-guide/README"


@pytest.mark.parametrize(
    ("read", "left"),
    [
        *[(" ".join(title + end for title in TITLES.split()), f"README{end} test{end}") for end in (".txt", ".md")],
        ("a.txt b.md", "LICENSE.txt c.pdf"),
        ("city.json state.json _extra.jsonl license_faq.jsonl", "notes.md license.txt dataset_info_.bz2"),
        ("a.xlsx", "~$a.xlsx .b.jsonl dataset_info.json"),
        ("training_data/a.jsonl training_data/blood_test_results.csv", "training_data/test.jsonl test/train.jsonl"),
        ("train/how-to-test.txt", "test/a.txt dev_set/b.txt"),
        ("wiki.train.txt", "wiki.test.txt wiki.valid.txt"),
        ("train.txt", "my_test.txt"),
        ("faq.txt", "faq_test.txt"),
        ("faq.csv blood_test_results.csv", "support_test.csv TestSet.csv testdata.csv dev-v2.0.json holdout.jsonl.gz"),
        ("train.jsonl contest.jsonl", "my_eval_questions.jsonl test-00000-of-00001-9f2c.parquet"),
    ],
)
def test_a_split_is_what_is_named_for_it_and_every_other_file_is_named(read, left, find):
    names, notes = find([*read.split(), *left.split()])
    assert names == sorted(read.split())
    assert [name for name in left.split() if name not in notes] == []


def test_a_hidden_folder_is_named_once(find):
    assert find(["a.jsonl", ".git/a.json", ".git/b/c.txt"])[1].endswith("as hidden: .git/.")


def test_an_empty_page_is_named_and_does_not_stop_the_run(find, write):
    write("", "set/stub.md")
    names, notes = find(["a.md"])
    assert names == ["a.md"] and "as empty: stub.md" in notes


def test_test_data_alone_is_trained_only_when_it_is_asked_for(find):
    with pytest.raises(UserError, match='no files for the split "train"') as refusal:
        find(["test.jsonl"])
    assert find([], split=json.loads(re.search("{.*}", str(refusal.value))[0])["split"])[0] == ["test.jsonl"]


def test_a_configurations_folder_names_no_split(find):
    assert find(["eval/a.jsonl", "eval/test.jsonl", "b/a.jsonl"], name="eval")[0] == ["eval/a.jsonl"]


def test_a_glob_means_what_it_matches(find):
    files = ["README.md", "a/b.md", "a/.c/d.md", "a/test.md", "e.pdf"]
    names, notes = find(files, "**/*.md")
    assert names == ["README.md", "a/b.md", "a/test.md"] and "trains on a/test.md too" in notes
    assert find([], "a/*.md", split="train")[0] == ["b.md"]
    with pytest.raises(UserError, match="holds no data files .* e.pdf"):
        find([], "*.pdf")


@pytest.mark.parametrize("pattern", ["", "**/*.jsonl"])
def test_links_lead_to_each_file_once(pattern, find, write, tmp_path):
    find(["a/a.jsonl", "b/b.jsonl"])
    write(pairs(1), "beside.jsonl")
    write(pairs(1), "outside/c.jsonl")
    links = {"x": ".", "y": ".", "up": "..", "a/z": "../b", "b/z": "../a", "c": "../outside", "d.jsonl": "a/a.jsonl"}
    for name, target in links.items():
        (tmp_path / "set" / name).symlink_to(target)
    assert [Path(name).name for name in find([], pattern)[0]] == ["a.jsonl", "b.jsonl", "c.jsonl"]


@pytest.mark.parametrize(
    "config",
    [
        {"data_files": [{"split": "train", "path": "data/*.jsonl"}, {"split": "test", "path": "data/test/*.jsonl"}]},
        {"data_files": "*.jsonl"},
        {"data_files": "**/b.jsonl"},
        {"data_files": ["./data/[ab].jsonl", "none/*", ".old/a.jsonl"]},
        {"data_files": "**/*.jsonl", "data_dir": "data"},
    ],
)
def test_a_cards_patterns_mean_the_files_that_datasets_reads(config, find, write, tmp_path):
    write(f"---\nconfigs: {json.dumps([{'config_name': 'default', **config}])}\n---\n", "set/README.md")
    files = ["a.jsonl", "data/a.jsonl", "data/ab.jsonl", "data/test/b.jsonl", "data/__x/b.jsonl", ".old/a.jsonl"]
    names, notes = find(files)
    builder = datasets.load_dataset_builder(str(tmp_path / "set"), cache_dir=str(tmp_path / "cache"))
    own = [Path(path).relative_to(tmp_path / "set").as_posix() for path in builder.config.data_files["train"]]
    assert names == sorted(own)
    assert all(name.partition("/")[0] in notes for name in files if name not in names)


@pytest.mark.parametrize("pattern", ["../beside.jsonl", "lost.jsonl", "**.jsonl", "zip://*::a.jsonl"])
def test_a_cards_pattern_that_finds_nothing_in_the_data_set_is_named(pattern, find, write):
    write(pairs(1), "beside.jsonl")
    write(f"---\nconfigs: [{{config_name: x, data_files: '{pattern}'}}]\n---\n", "set/README.md")
    with pytest.raises(UserError, match=re.escape(pattern)):
        find(["a.jsonl"])
