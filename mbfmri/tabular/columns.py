"""Looking up a table's columns by the names that users give, and comparing the labels in them."""

import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd

from mbfmri.errors import InputError, format_list, format_unknown_name
from mbfmri.tabular.source import format_source_location

_MAX_CASE_SENSITIVE_LENGTH = 2  # short codes such as A and a often denote different things


def _fold_case(name: object) -> str:
    return unicodedata.normalize("NFC", str(name)).casefold()


def find_column(names: Iterable[str], name: str) -> str | None:
    """Find a column name, ignoring letter case if there is no exact match.

    Parameters
    ----------
    names : iterable of str
        The columns of a table.
    name : str
        The name to look for.

    Returns
    -------
    str or None
        The name as `names` spells it, or None if there is no match.

    Raises
    ------
    InputError
        If several of `names` differ from `name` only in letter case.
    """
    names = names.tolist() if isinstance(names, pd.Index) else list(names)  # an Index iterates slowly
    if name in names:
        return name
    folded_name = _fold_case(name)
    matches = [candidate for candidate in names if _fold_case(candidate) == folded_name]
    if len(matches) > 1:
        raise InputError(
            f"'{name}' could be any of the columns {format_list(matches)}. Match its letter case."
        )
    return next(iter(matches), None)


def get_column(table: pd.DataFrame, name: str) -> pd.Series:
    """Get a column by the name that a user gave.

    Parameters
    ----------
    table : DataFrame
        Any table.
    name : str
        Matched as by `find_column`.

    Returns
    -------
    Series, shape (n_rows,)

    Raises
    ------
    InputError
        If there is no such column. The message names the file and the closest column.
    """
    if name in table.columns:
        return table[name]
    matched_name = find_column(table.columns, name)
    if matched_name is None:
        cause = format_unknown_name("column", name, table.columns)
        raise InputError(f"{format_source_location(table)}: {cause}")
    return table[matched_name]


def get_numeric_column(table: pd.DataFrame, name: str) -> pd.Series:
    """Get a column as floats.

    Parameters
    ----------
    table : DataFrame
        Any table.
    name : str
        Matched as by `find_column`.

    Returns
    -------
    Series of float, shape (n_rows,)
        NaN where the value is missing.

    Raises
    ------
    InputError
        If there is no such column, or a cell is text or infinite.
    """
    cells = get_column(table, name)
    values = cells
    if values.dtype.kind not in "fiub":
        values = pd.to_numeric(values, errors="coerce")
    if values.dtype != float:
        values = values.astype(float)
    is_invalid = ~np.isfinite(values.to_numpy()) & ~pd.isna(cells.to_numpy())
    if is_invalid.any():
        raise InputError(
            f"{format_source_location(table, is_invalid)}: '{cells[is_invalid].iloc[0]}' in column '{name}' "
            "is not a finite number. Write a plain number with a decimal point, or n/a."
        )
    return values


def format_label(value: object) -> str:
    """Convert a cell to a label, so that ``1``, ``1.0`` and ``"1"`` are the same level."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def format_labels(values: Iterable[object]) -> np.ndarray:
    """Apply `format_label` to each of `values`, giving an array of objects."""
    return np.array([format_label(value) for value in values], object)


def normalize_label(label: object) -> str:
    """Return a form of `label` that is the same for its likely misspellings.

    Parameters
    ----------
    label : object
        A cell of a table.

    Returns
    -------
    str
        In Unicode NFKC form, without trailing points and spaces, and case-folded if it has three or more
        characters.
    """
    text = unicodedata.normalize("NFKC", format_label(label)).rstrip(". ")
    if len(text) > _MAX_CASE_SENSITIVE_LENGTH:
        return text.casefold()
    return text


def check_label_consistency(values: pd.Series) -> None:
    """Reject two spellings of a label, such as ``left`` and ``Left``, which would count as two levels.

    Parameters
    ----------
    values : Series
        A column. Only its text is checked.

    Raises
    ------
    InputError
        With the lines of the rarer spelling.
    """
    if values.dtype.kind != "O":
        return
    commonest_spellings: dict[str, str] = {}
    for label in values.value_counts().index:
        if not isinstance(label, str):
            continue
        commonest_spelling = commonest_spellings.setdefault(normalize_label(label), label)
        if label != commonest_spelling:
            raise InputError(
                f"{format_source_location(values, values == label)}: column '{values.name}' holds {label!r}, "
                f"but elsewhere {commonest_spelling!r}. They differ only in letter case or punctuation. "
                "Use one spelling."
            )
