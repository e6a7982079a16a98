"""The recover stage: parameter recovery, the model confusion matrix and posterior predictive checks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mbfmri.behavior.recovery import (
    MIN_RECOVERY_CORRELATION,
    check_recoverable,
    list_applicable_checks,
    parse_true_distributions,
    recover_model,
    save_recovery,
)
from mbfmri.behavior.results import Fit
from mbfmri.errors import add_error_context, format_list
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.stages.fit import (
    check_convergence,
    get_bound_model,
    get_model_settings,
    get_or_fit_parameters,
    get_posterior_draws,
    get_settings,
)

# Each check is a step that gets only its own keys of [recover], so that an edit recomputes no other check.
_SETTINGS_BY_CHECK = {
    "parameters": {"agents", "truth", "starts"},
    "confusion": {"confusion_agents", "starts"},
    "predictive": {"predictive_simulations"},
}


def check_stage(context: PipelineContext) -> None:
    """Check that the model has a response, and validate the parameter names in ``truth``."""
    bound_model = get_bound_model(context)
    with add_error_context(f"{context.study_path}: recover"):
        check_recoverable(bound_model)
        parse_true_distributions(bound_model, context.study.recover.truth)


def run_stage(context: PipelineContext) -> None:
    """Run and save each check, and warn of poorly recovered parameters."""
    settings = context.study.recover
    labels = list(get_model_settings(context))
    for check in list_applicable_checks(settings, len(labels)):
        fit = _collect_fit(context, labels if check == "confusion" else labels[:1])
        draws = get_posterior_draws(context) if check == "predictive" else None
        if draws is not None:
            fit = replace(fit, parameters=draws)
        check_settings = settings.model_dump(include=_SETTINGS_BY_CHECK[check])
        call = partial(_save_check, fit, check, check_settings, context.seed)
        poorly_recovered = context.cache.run_step(f"recover/{check}", call).info
        if poorly_recovered:
            names = format_list(poorly_recovered)
            context.add_warning(
                "recover", f"Poorly recovered (Spearman below {MIN_RECOVERY_CORRELATION}): {names}."
            )


def _collect_fit(context: PipelineContext, labels: Sequence[str]) -> Fit:
    """Collect the models with `labels`, the main one first. The checks need no signals in the trials."""
    for label in labels:
        check_convergence(context, label)
    main_label, *comparison_labels = labels
    main_model = get_bound_model(context)
    return Fit(
        parameters=get_or_fit_parameters(context),
        trials=main_model.trials,
        parameter_names=main_model.parameter_names,
        label=main_label,
        comparison_parameters={label: get_or_fit_parameters(context, label) for label in comparison_labels},
        bound_models={label: get_bound_model(context, label) for label in labels},
        allow_unconverged=get_settings(context).allow_unconverged,
    )


def _save_check(
    fit: Fit, check: str, settings: Mapping[str, Any], seed: int, staging_directory: Path
) -> list[str]:
    """Write one check's tables, and return the poorly recovered parameters."""
    recovery = recover_model(fit, checks=[check], seed=seed, **settings)
    save_recovery(recovery, staging_directory / "behavior")
    return recovery.poorly_recovered
