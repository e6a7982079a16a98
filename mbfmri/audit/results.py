"""The audit's results over all participants, and their files."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from mbfmri.audit import answers
from mbfmri.audit.group_tests import (
    compare_models_in_regions,
    compare_models_in_voxels,
    compute_mean_tests,
)
from mbfmri.audit.participant import format_beta_column
from mbfmri.audit.scaling import AuditedRegression, audit_scaling
from mbfmri.audit.variants import Check
from mbfmri.behavior.comparison import DECISIVE_EXCEEDANCE
from mbfmri.files import sanitize_filename
from mbfmri.spaces.formats import Image, ImageLike, format_map_path, get_format
from mbfmri.spaces.io import write_image
from mbfmri.spaces.mesh_files import MeshLike
from mbfmri.tabular.io import write_table

# Each is an attribute of AuditResult, and the stem of a file.
_TABLE_NAMES = [
    "model_comparison",
    "parameters",
    "order",
    "prediction_errors",
    "scaling",
    "time_courses",
    "answers",
    "estimates",
]
_COLUMN_DESCRIPTIONS = {
    "participant_id": "The participant",
    "check": "Which question the variant serves",
    "region": "The region whose mean series was fitted",
    "model": "The model whose signals are in the design; baseline has none",
    "mean_log_bayes_factor": (
        "Mean log evidence relative to the baseline, cross-validated over runs if there are several"
    ),
    "expected_frequency": "Expected share of people whose signal this model explains best",
    "protected_exceedance": "Probability that this model is the most frequent, beyond chance",
    "beats_baseline": "The same, for this model and the baseline alone",
    "pairwise_exceedance": "Its lowest protected exceedance against any one other model or the baseline",
    "wins": f"Whether all three exceed {DECISIVE_EXCEEDANCE}",
    "effect": "The contrast or regressor",
    "variant": "Which variant of the design",
    "value": "The parameter's value on the grid, the number of the draw, or the time in seconds",
    "time": "Seconds from the event to the middle of the bin",
    "estimate": "Mean beta over participants; for one participant, their beta or a model's log Bayes factor",
    "se": "Its standard error",
    "low": "Lower end of its 95% confidence interval",
    "high": "Upper end of its 95% confidence interval",
    "t": "One-sample t over participants",
    "p": "Two-sided, uncorrected; the t test's, adjusted for skewness after Johnson (1978)",
    "n": "Participants",
    "modulator_sd": "The modulator's standard deviation over trials",
    "similarity": "Correlation of the variant's regressor with the study's; the median over participants",
    "attenuation": (
        "The beta that the study's design finds where the variant's regressor has a true beta of 1"
    ),
    "question": "The check",
    "subject": "What the answer is about",
    "verdict": "The answer in a word",
    "answer": "The answer in a sentence",
    "name": "The regression",
    "level": "The level of `by`",
    "scaling": "raw: betas as fitted; standardized: per standard deviation of the modulator",
    "term": "The predictor",
    "coding": "The null: BOLD follows the signal in its own units, or adapted to each person's range",
    "slope": "The observed bisquare slope, on the region's mean series",
    "slope_p": "Its p against zero, by the regression's standard_error",
    "null_low": "2.5th percentile of the slope when neural gain is unrelated to the predictors",
    "null_median": "Its median",
    "null_high": "Its 97.5th percentile",
    "percentile": "Where the observed slope lies in that null, from 0 to 100",
}
_TRIAL_LABEL_DESCRIPTIONS = {
    "participant_id": "The participant",
    "run": "The run's entities",
    "event": "The event whose occurrence this is",
    "volume": "Its volume, from 0, in the run's single-trial image",
}


@dataclass(frozen=True, eq=False, repr=False)
class AuditResult:
    """The answers of an audit, and the tables behind them. ``docs/audit.md`` explains each check.

    Each table has the columns of the file ``audit/NAME.tsv``, and no rows if its check does not apply.

    Attributes
    ----------
    answers : DataFrame
        ``question`` (the name of a table below), ``subject``, ``verdict`` and ``answer``.
    model_comparison : DataFrame
        Random-effects selection among the models and the baseline, in each region.
    parameters, order, prediction_errors : DataFrame
        The test of the mean beta for each region, effect and variant of the design.
    scaling : DataFrame
        Each regression's slopes, and their distribution under equal neural gain.
    time_courses : DataFrame
        Each regressor's mean beta against the ``time`` from its event, in seconds.
    estimates : DataFrame
        Each participant's values behind the tables above.
    single_trials : DataFrame
        Each trial's events row, with its beta in each region.
    model_maps : dict of str to Nifti1Image
        The protected exceedance of each model and of the baseline. Empty without ``maps``.
    single_trial_maps : dict of (str, str, str) to Nifti1Image
        A volume for each trial, by participant, run and event. Empty without ``single_trial_maps``.
    warnings : list of str
        Why a check that was requested could not be made.
    """

    answers: pd.DataFrame
    model_comparison: pd.DataFrame
    parameters: pd.DataFrame
    order: pd.DataFrame
    prediction_errors: pd.DataFrame
    scaling: pd.DataFrame
    time_courses: pd.DataFrame
    estimates: pd.DataFrame
    single_trials: pd.DataFrame
    model_maps: dict[str, Image]
    single_trial_maps: dict[tuple[str, str, str], Image] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        heading = f"Audit with {len(self.answers)} answers"
        return "\n".join([heading, *self.answers["answer"], *self.warnings])


def summarize_audit(
    participant_estimates: Sequence[pd.DataFrame],
    participant_trials: Sequence[pd.DataFrame],
    evidence_maps: Sequence[Mapping[str, ImageLike]],
    regressions: Sequence[AuditedRegression],
    simulation_count: int,
    seed: int,
    mesh: MeshLike | None = None,
) -> AuditResult:
    """Test the participants' results over the sample, and answer the audit's questions.

    Parameters
    ----------
    participant_estimates, participant_trials : sequence of DataFrame
        Each participant's `ParticipantAudit.estimates`, and their `single_trials` if they have any.
    evidence_maps : sequence of mapping of str to image
        Each participant's `ParticipantAudit.log_bayes_factors`, as images.
    regressions : sequence of AuditedRegression
    simulation_count : int
        The number of simulated studies in each null distribution of the scaling check.
    seed : int
    mesh : MeshFiles, optional
        The meshes of surface maps that are given as files.

    Returns
    -------
    AuditResult
        Without `single_trial_maps`.
    """
    estimates = pd.concat(participant_estimates, ignore_index=True)
    model_comparison = compare_models_in_regions(estimates)
    parameters = compute_mean_tests(estimates, Check.PARAMETERS)
    if parameters["variant"].nunique() < 2:  # only the study's own design was fitted
        parameters = parameters.iloc[:0]
    order = compute_mean_tests(estimates, Check.ORDER).drop(columns=["value", "similarity"])
    prediction_errors = compute_mean_tests(estimates, Check.PREDICTION_ERROR).drop(
        columns=["value", "similarity"]
    )
    time_courses = compute_mean_tests(estimates, Check.TIME_COURSE).drop(columns=["variant", "similarity"])
    scaling, warnings = audit_scaling(estimates, regressions, simulation_count, seed)

    answers_by_question = {
        "model_comparison": answers.interpret_model_comparison(model_comparison),
        "parameters": answers.interpret_parameter_tests(parameters),
        "order": answers.interpret_order_tests(order),
        "prediction_errors": answers.interpret_prediction_error_tests(prediction_errors),
        "scaling": answers.interpret_scaling_nulls(scaling),
    }
    answer_rows = []
    for question, question_answers in answers_by_question.items():
        answer_rows += [(question, *answer) for answer in question_answers]
    return AuditResult(
        answers=pd.DataFrame(answer_rows, columns=["question", *answers.Answer._fields]),
        model_comparison=model_comparison,
        parameters=parameters,
        order=order,
        prediction_errors=prediction_errors,
        scaling=scaling,
        time_courses=time_courses.rename(columns={"value": "time"}),
        estimates=estimates,
        single_trials=_concatenate_trials(participant_trials),
        model_maps=compare_models_in_voxels(evidence_maps, mesh),
        warnings=warnings,
    )


def _concatenate_trials(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    label_columns = list(_TRIAL_LABEL_DESCRIPTIONS)
    if not tables:
        return pd.DataFrame(columns=label_columns)
    trials = pd.concat(tables, ignore_index=True)
    return trials[[*label_columns, *trials.columns.drop(label_columns)]]


def save_audit(result: AuditResult, region_names: Collection[str], directory: Path) -> None:
    """Write the tables that have rows, with their sidecars, and the maps of the models.

    Parameters
    ----------
    result : AuditResult
    region_names : collection of str
        The audited regions.
    directory : Path
        The ``audit`` directory of the outputs.
    """
    for name in _TABLE_NAMES:
        table = getattr(result, name)
        if len(table):
            write_table(
                table, directory / f"{name}.tsv", {column: _COLUMN_DESCRIPTIONS[column] for column in table}
            )
    if len(result.single_trials):
        descriptions = dict.fromkeys(result.single_trials.columns, "From the events, or a model signal")
        descriptions |= _TRIAL_LABEL_DESCRIPTIONS
        descriptions |= {format_beta_column(name): f"The trial's beta in {name}" for name in region_names}
        write_table(result.single_trials, directory / "single_trials.tsv", descriptions)
    for label, image in result.model_maps.items():
        stem = f"model-{sanitize_filename(label)}_stat-protectedExceedance_statmap"
        write_image(image, directory / format_map_path(stem, get_format(image)))
