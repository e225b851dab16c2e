import datasets
import numpy as np
import pandas as pd

from hf_ext.data.read.in_memory import plain_rows


def test_a_class_label_is_its_name():
    features = datasets.Features({"label": datasets.ClassLabel(names=["spam", "ham"])})
    rows = plain_rows("rows", datasets.Dataset.from_dict({"label": [1, 0, -1]}, features))
    assert [row["label"] for row in rows] == ["ham", "spam", None]


def test_a_narrow_float_reads_as_it_is_shown():
    assert list(plain_rows("rows", pd.DataFrame({"x": np.float32([0.1, np.nan])}))) == [{"x": 0.1}, {"x": None}]
