"""A step's key changes with whatever its function could read from its arguments."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mbfmri import read_table
from mbfmri.cache_keys import encode_argument
from mbfmri.first_level.settings import FirstLevelSettings


@dataclass
class Inputs:
    values: object


def encode(value):
    return repr(encode_argument(value, Path.read_bytes))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.zeros((2, 3)), np.zeros((3, 2))),
        (np.zeros(5000), np.r_[np.zeros(2500), 1e-12, np.zeros(2499)]),
        (pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]})),
        (pd.DataFrame({"a": ["1"]}), pd.DataFrame({"a": [1]})),
        (pd.DataFrame({"a": ["n/a"]}), pd.DataFrame({"a": [None]})),
        (pd.Series([1], index=["sub-01"]), pd.Series([1], index=["sub-02"])),
        (FirstLevelSettings(), FirstLevelSettings(noise="ols")),
        (Inputs({"a": 1, "b": 2}), Inputs({"b": 2, "a": 1})),
    ],
    ids=["shape", "one value", "column name", "dtype", "missing value", "index", "setting", "order"],
)
def test_different_arguments_have_different_keys(first, second):
    assert encode(first) != encode(second)


def test_key_of_a_table_does_not_depend_on_its_file(tmp_path):
    paths = [tmp_path / "first.tsv", tmp_path / "second.tsv"]
    for path in paths:
        path.write_text("choice\treward\nleft\t1\nn/a\t0\n")

    assert encode(read_table(paths[0])) == encode(read_table(paths[1]))


def test_argument_without_a_key_is_rejected():
    with pytest.raises(TypeError, match="object"):
        encode(Inputs(object()))
