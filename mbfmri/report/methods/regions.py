"""The methods of the ROI analyses and of the audit."""

from pathlib import PurePath
from typing import Any

from mbfmri.report.formatting import join_with_and
from mbfmri.report.labels import NO_LABELS, Labels, get_labels
from mbfmri.report.methods.behavior_tests import describe_behavior_tests, read_tests
from mbfmri.report.methods.group import describe_map_selection
from mbfmri.report.reader import OutputReader
from mbfmri.report.statistics_text import format_feature_count
from mbfmri.roi.means import ATLAS_RESAMPLE_COUNT
from mbfmri.roi.saving import RegionMetadata

_BISQUARE_REGRESSION = (
    "Regressions used bisquare weights (Holland and Welsch, 1977) as in MATLAB's robustfit, and "
    "two-sided t tests with Holm's correction (Holm, 1979) within each family."
)
_SANDWICH_ERRORS = (
    "To allow for unequal error variances, sandwich standard errors were the largest of robustfit's, "
    "HC3 (MacKinnon and White, 1985) and one from a log-linear variance function (Harvey, 1976). The "
    "last two used winsorised residuals, and included the squared difference between the bisquare "
    "and least-squares estimates in their variance."
)
_BINARY_PREDICTORS = (
    "A binary predictor had at most the degrees of freedom of two groups the size of its smaller one."
)
_SANDWICH_ERRORS_AFTER_SELECTION = (
    "In regions chosen from the data, they also allowed for the correlation of a slope with the "
    "selecting contrast that unequal variances cause."
)
_MEAN_TESTS = (
    "In regions that were fixed in advance, mean estimates were compared with zero by two-sided t tests, "
    "adjusted for skewness (after Johnson, 1978)."
)
MAX_T_METHOD = (
    "was controlled by the maximum t statistic. Each corrected p was the larger of that under sign flips of "
    "whole participants (Nichols and Holmes, 2002) and that from an equal-tailed bootstrap, which allows for "
    "skew (Westfall and Young, 1993), with up to {count:,} resamples each."
)
_TESTS_AFTER_SELECTION = (
    "In regions chosen from the data, only group differences and correlations orthogonal to the selecting "
    "contrast were tested, and each p was at least that of the corresponding bisquare slope, whose standard "
    "error allowed for the selection."
)


def describe_region(metadata: RegionMetadata, labels: Labels = NO_LABELS) -> str:
    """Return the sentence that defines a region and says how it was chosen."""
    definition = metadata.definition
    name = labels.format_name(metadata.region)
    if metadata.kind == "peak_of":
        return _describe_peak_region(metadata, labels)
    if metadata.atlas_regions:
        return (
            f"The atlas “{name}” comprised the {len(metadata.atlas_regions)} regions of "
            f"{PurePath(definition['atlas']).name}."
        )
    if metadata.kind == "spheres":
        centers = [_format_point(center) for center in definition["spheres"]]
        shape = "spheres" if len(centers) > 1 else "a sphere"
        extent = f"{shape} of radius {definition['radius']:g} mm centred at {join_with_and(centers)}"
    elif metadata.kind == "atlas":
        extent = f"labels {join_with_and(definition['labels'])} of {PurePath(definition['atlas']).name}"
    elif metadata.kind == "vertices":
        centers = [f"{side} {join_with_and(indices)}" for side, indices in definition["vertices"].items()]
        extent = f"{definition['radius']:g} mm along the surface around the vertices {'; '.join(centers)}"
    elif metadata.kind == "mask":
        extent = f"the mask {PurePath(definition['mask']).name}"
    else:
        extent = f"the {metadata.kind} {join_with_and(definition[metadata.kind])}"
    size = format_feature_count(metadata.n_voxels, metadata.feature_noun)
    return f"The region “{name}” was defined as {extent} ({size})."


def _format_point(coordinates: list[float]) -> str:
    return "(" + ", ".join(f"{coordinate:g}" for coordinate in coordinates) + ")"


def _describe_peak_region(metadata: RegionMetadata, labels: Labels) -> str:
    definition = metadata.definition
    location = f"the peak of the group contrast {labels.format_name(definition['peak_of'])}"
    if definition.get("radius"):
        location = f"a sphere of {definition['radius']:g} mm at {location}"
    if definition.get("within"):
        location += f" within {labels.format_name(definition['within'])}"
    selection = "which was the same for all participants"
    if metadata.chosen == "leave_one_out_peak":
        selection = "which was found for each participant from the other participants' data"
    name = labels.format_name(metadata.region)
    return f"The region “{name}” was chosen from the data, as {location}, {selection}."


def describe_regression_sample(model: dict[str, Any], labels: Labels = NO_LABELS) -> list[str]:
    """Describe which estimates went into a regression.

    Parameters
    ----------
    model : dict
        The regression's entry in ``roi/models.json``.
    labels : Labels

    Returns
    -------
    list of str
        No sentences if the regression used one estimate of every participant.
    """
    sentences = describe_map_selection(model, labels)
    if model["contrast"]:
        sentences.append(
            f"Each participant's outcome was the contrast {labels.format_term(model['contrast'])}."
        )
    factors = [factor for factor in model["averaged_over"] if len(model["levels"].get(factor, ())) != 1]
    if factors:
        sentences.append(f"Each participant's estimates were averaged over {labels.format_names(factors)}.")
    return sentences


def describe_roi_analyses(reader: OutputReader) -> list[str]:
    """Return the sentences on the regions, their tests and regressions; none if there are no regions."""
    labels = get_labels(reader)
    sentences = [describe_region(metadata, labels) for metadata in reader.regions.values()]
    sentences += _describe_tests(reader)
    models = reader.read_json("roi/models.json")
    if not models:
        return sentences
    for name, model in models.items():
        sentences.append(_describe_regression(name, model, labels))
        sentences += describe_regression_sample(model, labels)
    sentences.append(_BISQUARE_REGRESSION)

    coefficients = reader.read_table("roi/regressions.tsv")
    scaling_counts = coefficients.groupby("name", sort=False)["scaling"].nunique()
    standardized_names = [
        f"“{labels.format_name(name)}”" for name in scaling_counts.index[scaling_counts > 1]
    ]
    if standardized_names:
        sentences.append(_describe_scalings(standardized_names, len(models)))
    if coefficients["unique_p"].notna().any():
        sentences.append(
            "Regressions on a modulator that later ones were orthogonalised against were repeated on its "
            "unique effect."
        )

    sandwich_regions = {model["region"] for model in models.values() if model["standard_error"] == "sandwich"}
    peak_regions = {name for name, metadata in reader.regions.items() if metadata.kind == "peak_of"}
    if sandwich_regions:
        sentences.append(_SANDWICH_ERRORS)
    if sandwich_regions and _has_binary_predictor(reader):
        sentences.append(_BINARY_PREDICTORS)
    if sandwich_regions & peak_regions:
        sentences.append(_SANDWICH_ERRORS_AFTER_SELECTION)
    return sentences


def _has_binary_predictor(reader: OutputReader) -> bool:
    has_factor = reader.read_table("roi/regressions.tsv")["term"].str.contains("[", regex=False).any()
    value_counts = reader.read_table("roi/points.tsv").groupby(["name", "term"])["x"].nunique()
    return bool(has_factor or (value_counts == 2).any())


def _describe_tests(reader: OutputReader) -> list[str]:
    sentences = []
    means = reader.read_table("roi/means.tsv")
    if not means.empty and means["p"].notna().any():
        sentences.append(_MEAN_TESTS)
    if not means.empty and means["p_corrected"].notna().any():
        method = MAX_T_METHOD.format(count=ATLAS_RESAMPLE_COUNT)
        sentences.append(f"The family-wise error rate over the regions of an atlas {method}")
    sentences += describe_behavior_tests(reader, is_roi=True)
    has_peak_region = any(metadata.kind == "peak_of" for metadata in reader.regions.values())
    if has_peak_region and read_tests(reader, is_roi=True):
        sentences.append(_TESTS_AFTER_SELECTION)
    return sentences


def _describe_regression(name: str, model: dict[str, Any], labels: Labels) -> str:
    outcome = (
        "of the imported maps" if model["maps"] else f"effect of {labels.format_names(model['effects'])}"
    )
    predictors = labels.format_term(model["formula"])
    if model["covariates"]:
        predictors += f", adjusting for {labels.format_names(model['covariates'])}"
    if model["by"]:
        predictors += f", within each {labels.format_name(model['by'])}"
    return (
        f"In the analysis “{labels.format_name(name)}”, the mean {outcome} in "
        f"{labels.format_name(model['region'])} was regressed across participants on {predictors} (tuning "
        f"constant {model['tune']:g}; {model['standard_error']} standard errors)."
    )


def _describe_scalings(standardized_names: list[str], regression_count: int) -> str:
    if len(standardized_names) == regression_count:
        subject = "Each regression was"
    elif len(standardized_names) == 1:
        subject = f"The regression {standardized_names[0]} was"
    else:
        subject = f"The regressions {join_with_and(standardized_names)} were"
    return (
        f"{subject} run on raw betas and on betas per standard deviation of the modulator "
        "(Lebreton et al., 2019), and a slope was considered significant only if it was so in both."
    )


def describe_audit(reader: OutputReader) -> list[str]:
    """Return a sentence on each question that the audit examined; none if it was not run."""
    if not reader.has_file("audit/estimates.tsv"):
        return []
    settings = reader.get_settings("audit", "audit")
    sentences = [
        "In the robustness analyses, one-sample t tests were adjusted for skewness (after Johnson, 1978)."
    ]
    if reader.has_file("audit/model_comparison.tsv"):
        sentences.append(
            "Models were compared in the BOLD signal, with a baseline that had no model signals, by "
            f"{_describe_neural_evidence(reader)} and random-effects selection (Rigoux et al., 2014)."
        )
    if reader.has_file("audit/parameters.tsv"):
        sentences.append(_describe_parameter_variants(reader, settings))
    if reader.has_file("audit/order.tsv"):
        sentences.append("Each modulator was also tested first in the order, and for its unique effect.")
    if reader.has_file("audit/prediction_errors.tsv"):
        sentences.append(
            "Prediction errors were split into outcome and expectation, which were tested separately."
        )
    if reader.has_file("audit/scaling.tsv"):
        sentences.append(
            f"Regression slopes were compared with {settings['simulations']:,} simulations of equal neural "
            "gain under each of two codings (Lebreton et al., 2019)."
        )
    return sentences


def _describe_neural_evidence(reader: OutputReader) -> str:
    has_one_run = [len(summary.fitted_runs) == 1 for summary in reader.design_summaries]
    if all(has_one_run):
        return "approximate evidence"
    evidence = "evidence cross-validated over runs (Soch et al., 2016)"
    if any(has_one_run):
        return f"{evidence}, or approximated where there was one run,"
    return evidence


def _describe_parameter_variants(reader: OutputReader, settings: dict[str, Any]) -> str:
    phrases = ["with individual and median parameters"]
    if settings["grid"]:
        phrases.append(f"on a grid of {settings['grid']} values of each")
    if (reader.read_table("audit/parameters.tsv")["variant"] == "draw").any():
        phrases.append(f"on {settings['draws']} posterior draws")
    return f"Regional effects were repeated {join_with_and(phrases)} (Wilson and Niv, 2015)."
