"""The methods of the peri-event time courses."""

from typing import Any

from mbfmri.report.formatting import join_with_and
from mbfmri.report.labels import NO_LABELS, Labels, get_labels
from mbfmri.report.methods.glms import format_glm_name
from mbfmri.report.methods.regions import MAX_T_METHOD
from mbfmri.report.reader import OutputReader
from mbfmri.roi.time_courses import MODELS_FILE

_EXTRACTION = (
    "For peri-event time courses (after Behrens et al., 2008), the unsmoothed signal was averaged within "
    "each region. The nuisance regressors were fitted together with the task regressors and their "
    "contribution was removed, and the series was interpolated with a cubic spline. Samples outside a run "
    "or next to a censored volume were omitted."
)
_INFERENCE = (
    "Participants' estimates were tested against zero at each time point by two-sided t tests, "
    "adjusted for skewness (after Johnson, 1978). For each term, the family-wise error rate "
    "over all time points and regions of an analysis {method}"
)


def describe_time_course(model: dict[str, Any], labels: Labels = NO_LABELS) -> list[str]:
    """Return the sentences on one entry of ``roi/time_course_models.json``."""
    start, end = model["window"]
    event = labels.format_name(model["event"])
    if model["glm"]:
        event += f" in {format_glm_name(model['glm'], labels)}"
    unit = ", in percent of its mean," if model["is_percent"] else ""
    regions = labels.format_names(model["regions"])
    sentences = [
        f"The signal in {regions}{unit} was sampled every {model['step']:g} s from "
        f"{start:g} to {end:g} s relative to the onset of {event}."
    ]
    if model["rows"]:
        sentences.append(f"Only trials with {model['rows']} were included.")
    if not model["signals"]:
        return [*sentences, "At each time point it was averaged over each participant's trials."]
    details = ["an intercept for each run"]
    if len(model["signals"]) > 1:
        details.append("no orthogonalisation")
    if model["standardize"]:
        details.append("predictors scaled to unit within-run standard deviation")
    sentences.append(
        f"At each time point it was regressed across each participant's trials on "
        f"{labels.format_names(model['signals'])}, with {join_with_and(details)}."
    )
    return sentences


def describe_time_courses(reader: OutputReader) -> list[str]:
    """Return the sentences on all time courses; none if there are none."""
    models = reader.read_json(f"roi/{MODELS_FILE}").values()
    if not models:
        return []
    sentences = [_EXTRACTION]
    for model in models:
        sentences += describe_time_course(model, get_labels(reader))
    permutation_count = max(model["permutations"] for model in models)
    return [*sentences, _INFERENCE.format(method=MAX_T_METHOD.format(count=permutation_count))]
