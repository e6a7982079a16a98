"""The means of regional estimates over participants, and their tests."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from mbfmri.rng import make_rng
from mbfmri.roi.selection import SelectionContrast
from mbfmri.stats.means import MeanTests, compute_max_t_p
from mbfmri.tabular.columns import format_label, get_column

ATLAS_RESAMPLE_COUNT = 10_000


def collect_groupings(samples: Iterable[tuple[pd.DataFrame, Sequence[str]]]) -> dict[str, pd.Series]:
    """Collect the columns by which analyses divide their participants.

    Parameters
    ----------
    samples : iterable of (DataFrame, sequence of str)
        Each analysis's participants table, and the names of its between-participant factors.

    Returns
    -------
    dict of str to Series
        Each factor's labels, indexed by participant ID, for everyone who is in an analysis with that factor.
    """
    columns: dict[str, list[pd.Series]] = {}
    for participants_table, factor_names in samples:
        for name in factor_names:
            values = get_column(participants_table, name).set_axis(participants_table["participant_id"])
            columns.setdefault(name, []).append(values)
    return {
        name: pd.concat(parts).groupby(level=0).first().map(format_label) for name, parts in columns.items()
    }


def average_by_condition(
    betas: pd.DataFrame, within_factors: Sequence[str], condition_names: Sequence[str]
) -> tuple[pd.DataFrame, list[str]]:
    """Replace the factor ``session`` by the conditions of the sessions.

    Parameters
    ----------
    betas : DataFrame
        As for `compute_group_means`, with the columns `condition_names`.
    within_factors, condition_names : sequence of str

    Returns
    -------
    estimates : DataFrame
        A participant's mean estimate in each cell. A session whose condition is n/a is omitted, unless
        its effect has no conditions at all.
    factor_names : list of str
        Those of `within_factors` and `condition_names` that distinguish the cells.
    """
    if not condition_names:
        return betas, list(within_factors)
    has_condition = betas[list(condition_names)].notna().all(axis=1)
    is_replaced = has_condition.groupby(betas["effect"]).transform("any")
    rows = betas.assign(session=betas["session"].mask(is_replaced))[has_condition | ~is_replaced]
    factor_names = [name for name in (*within_factors, *condition_names) if rows[name].notna().any()]
    keys = ["participant_id", "region", "effect", *factor_names]
    cells = rows.groupby(keys, sort=False, dropna=False, observed=True)
    return cells["estimate"].mean().reset_index(), factor_names


def compute_group_means(
    betas: pd.DataFrame,
    within_factors: Sequence[str],
    groupings: Mapping[str, pd.Series],
    selections: Mapping[str, SelectionContrast],
    atlas_by_region: Mapping[str, str],
    seed: int,
) -> pd.DataFrame:
    """Average and test the estimates of each region and effect, over all participants and in each group.

    Parameters
    ----------
    betas : DataFrame
        With ``participant_id``, ``region``, ``effect``, ``estimate`` and `within_factors`.
    within_factors : sequence of str
        The columns that distinguish one participant's maps of an effect.
    groupings : mapping of str to Series
        The result of `collect_groupings`.
    selections : mapping of str to SelectionContrast
        For each region at a peak, the contrast whose peak it is. No mean is tested there, since one person's
        effects are correlated. The contrast's own effects get no standard error either, since the selection
        makes the participants' estimates depend on each other.
    atlas_by_region : mapping of str to str
        The whole atlas of each region that belongs to one.
    seed : int
        The seed of the resampling over an atlas's regions.

    Returns
    -------
    DataFrame
        region, effect, by, level, `within_factors`, mean, se, n, t, df, p and p_corrected, which is
        family-wise over the regions of an atlas. ``by`` is missing for all participants.
    """
    tables = [betas.assign(by=None, level=None)]
    for name, labels in groupings.items():
        grouped_betas = betas.assign(by=name, level=betas["participant_id"].map(labels))
        tables.append(grouped_betas.dropna(subset="level"))
    family_keys = ["effect", "by", "level", *within_factors]
    rows = pd.concat(tables, ignore_index=True)
    cells = rows.groupby(["region", *family_keys], sort=False, dropna=False, observed=True)
    means = cells["estimate"].agg(mean="mean", se="sem", n="count", skewness="skew").reset_index()

    tests = MeanTests(*(means[name].to_numpy() for name in ("mean", "se", "n", "skewness")))
    means = means.drop(columns="skewness").assign(t=tests.t, df=tests.df, p=tests.compute_p())
    for region_name, selection in selections.items():
        is_in_region = means["region"] == region_name
        means.loc[is_in_region, ["t", "df", "p"]] = np.nan
        means.loc[is_in_region & means["effect"].isin(selection.effects), "se"] = np.nan

    atlas_names = rows["region"].map(lambda name: atlas_by_region.get(name, ""))
    atlas_rows = rows.assign(_atlas=atlas_names, _mean_index=cells.ngroup())[atlas_names != ""]
    means["p_corrected"] = np.nan
    for _, family in atlas_rows.groupby(["_atlas", *family_keys], dropna=False, observed=True):
        estimates = family.pivot(index="participant_id", columns="_mean_index", values="estimate")
        rng = make_rng(seed, "atlas")
        means.loc[estimates.columns, "p_corrected"] = compute_max_t_p(
            estimates.to_numpy(), ATLAS_RESAMPLE_COUNT, rng
        )
    return means
