import datetime
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from datasets import Dataset, DatasetDict, Features, Value

from hf_ext.recipe.fields import Source
from hf_ext.recipe.load import resolve_recipe
from hf_ext.runner.from_python import python_layers
from hf_ext.system.errors import UserError

ROWS = [{"prompt": "007", "completion": "NA"}, {"prompt": "${HOME} é\u2028", "completion": "1.50"}]
OTHER = [{"prompt": "a", "completion": "b"}]


def recipe(start=None, **keys):
    return resolve_recipe(python_layers(start, {"model_name_or_path": "me/base", **keys}))


def rows_of(source):
    return [json.loads(line) for line in Path(source.path).read_bytes().splitlines()]


def stored(table):
    return rows_of(recipe(dataset=table).data.sources[0])


def test_the_same_rows_are_one_file_with_their_text_unchanged_whatever_holds_them():
    frame, dataset = pd.DataFrame(ROWS, index=["z", "z"]), Dataset.from_list(OTHER + ROWS).select([1, 2])
    tables = [ROWS, tuple(ROWS), frame, frame.astype("category"), frame.convert_dtypes(dtype_backend="pyarrow")]
    tables += [[frame], dataset, dataset.with_format("pandas"), DatasetDict(test=dataset.take(1), train=dataset)]
    assert len({recipe(dataset=table).data.dataset for table in tables}) == 1
    assert stored(ROWS) == ROWS


def test_cells_are_stored_as_they_are_shown():
    frame = pd.DataFrame({"n": np.array([0.1, np.nan], "float32"), "k": pd.array([None, 2**60]), 3: [True, False]})
    frame["day"], frame["text"] = [datetime.date(2020, 1, 2), pd.NaT], [np.nan, "nan"]
    assert stored(frame) == [
        {"n": 0.1, "k": None, "3": True, "day": "2020-01-02", "text": None},
        {"n": None, "k": 2**60, "3": False, "day": None, "text": "nan"},
    ]
    assert stored(Dataset.from_dict({"n": [0.1]}, Features(n=Value("float32")))) == [{"n": 0.1}]
    assert stored([{"input_ids": torch.tensor([1, 2]), "path": "a"}]) == [{"input_ids": [1, 2], "path": "a"}]


def test_nulls_that_arrow_added_are_dropped_and_the_users_own_are_kept():
    rows = [{"messages": [{"role": "user", "content": "a"}, {"role": "tool", "name": "f", "content": "b"}]}]
    assert stored(Dataset.from_list(rows)) == rows
    assert stored(pa.Table.from_pylist(rows).to_pandas()) == rows
    ragged = [{"completion": {"colour": None}}, {"system": "s", "completion": "c"}]
    assert stored(ragged) == ragged
    assert stored(pd.DataFrame(ragged[:1])) == ragged[:1]


def test_a_table_may_stand_wherever_a_path_does(chat_file):
    splits = DatasetDict(train=Dataset.from_list(ROWS), test=Dataset.from_list(OTHER))
    sources = [{"path": pd.DataFrame(ROWS), "weight": np.int64(2)}, chat_file, OTHER, Source(path=splits, split="test")]
    data = recipe(dataset=sources, eval_dataset=splits).data
    assert [rows_of(data.sources[n]) for n in (0, 2, 3)] == [ROWS, OTHER, OTHER]
    assert (data.sources[0].weight, data.sources[1].path) == (2, str(chat_file))
    assert rows_of(data.eval_sources[0]) == OTHER


def test_values_stay_values_and_keys_win_over_a_dict_that_wins_over_its_parent():
    start = {"extends": "sft_qlora", "description": "mine", "lora_r": 4, "seed": 1, "run_name": "${HOME}"}
    found = recipe(start, seed=np.int32(2), learning_rate=np.float32(1e-4), lora_target_modules={"v_proj", "q_proj"})
    assert (found.name, found.model.finetune_type, found.model.lora_r) == ("sft_qlora", "qlora", 4)
    assert [found.training[key] for key in ("seed", "learning_rate", "run_name")] == [2, 1e-4, "${HOME}"]
    assert found.model.lora_target_modules == ["q_proj", "v_proj"]
    assert start["extends"] and recipe("sft_qlora", dtype=torch.bfloat16).model.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame(columns=["text"]), "dataset has no rows"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), 'two columns named "text"'),
        (pd.Series(["a"]), "dataset is a Series. Give a path, a DataFrame"),
        ({"text": ["a", "b"]}, 'dataset is a dict without a "path"'),
        ([*ROWS, "text"], "row 3 is a str"),
        ([{"text": "a", "picture": b"\0"}], 'row 1: "picture" is a bytes'),
        (DatasetDict(a=Dataset.from_list(ROWS), b=Dataset.from_list(ROWS)), "has the splits a, b"),
        (Dataset.from_list(ROWS).to_iterable_dataset(), "is a stream"),
    ],
)
def test_a_table_that_cannot_be_stored_is_refused_with_the_place(table, message):
    with pytest.raises(UserError, match=message):
        recipe(dataset=table)
