"""Turning a step's arguments into the JSON values that its cache key is a hash of."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel
lazy import pandas as pd

lazy from mbfmri.tabular.source import has_source_index

# The types that are their own JSON value. Subclasses are too, but take longer to recognise.
_SCALAR_TYPES = frozenset({type(None), str, bool, int, float})


def encode_argument(value: Any, encode_path: Callable[[Path], Any]) -> Any:
    """Return a JSON value that differs whenever a result computed from `value` could.

    Parameters
    ----------
    value
        Scalars, paths, arrays, tables, settings, dataclasses and objects with ``compute_cache_key``, in any
        nesting of lists, tuples, sets and mappings.
    encode_path
        Returns what stands for a file.

    Raises
    ------
    TypeError
        For any other type, such as the pipeline's context, through which a step could read anything.
    """
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return _encode_items(value, encode_path)
    if isinstance(value, Path):
        return encode_path(value)
    if isinstance(value, (dict, Mapping)):
        return [_encode_items(value, encode_path), _encode_items(value.values(), encode_path)]
    if isinstance(value, (set, frozenset)):
        return sorted(_encode_items(value, encode_path), key=repr)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return _encode_array(value, encode_path)
    if isinstance(value, (pd.DataFrame, pd.Series)):
        return _encode_table(pd.DataFrame(value), encode_path)
    return encode_argument(_get_content(value), encode_path)


def _get_content(value: Any) -> Any:
    """Return what a result can depend on in an object that is not a container."""
    if hasattr(type(value), "compute_cache_key"):
        return value.compute_cache_key()
    if isinstance(value, BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"a step's argument has the type {type(value).__name__}, which has no cache key.")


def _encode_items(items: Iterable[Any], encode_path: Callable[[Path], Any]) -> list[Any]:
    return [item if type(item) in _SCALAR_TYPES else encode_argument(item, encode_path) for item in items]


def _encode_array(array: np.ndarray, encode_path: Callable[[Path], Any]) -> Any:
    if array.dtype.hasobject:
        return encode_argument(array.tolist(), encode_path)
    return [array.dtype.descr, array.shape, hashlib.sha256(array.tobytes()).hexdigest()]


def _encode_table(table: pd.DataFrame, encode_path: Callable[[Path], Any]) -> Any:
    # A source index has the file and line of each row, which change when a study is moved.
    index = np.arange(len(table)) if has_source_index(table) else table.index.to_numpy()
    columns = []
    for _, values in table.items():
        array = np.asarray(values.array)
        if array.dtype.hasobject:
            array = np.where(pd.isna(array), np.array(None), array)
        columns.append(_encode_array(array, encode_path))
    return [_encode_items(table.columns.tolist(), encode_path), _encode_array(index, encode_path), columns]
