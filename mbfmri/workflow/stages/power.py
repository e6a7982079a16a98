"""The power stage, which simulates a planned study and reads no data."""

from functools import partial
from pathlib import Path

from mbfmri.errors import add_error_context
from mbfmri.memoization import memoize
from mbfmri.simulate.power import estimate_power, save_power
from mbfmri.simulate.power_agents import PowerPlan, make_power_plan
from mbfmri.workflow.context import PipelineContext
from mbfmri.workflow.stages.fit import get_model_settings


def check_stage(context: PipelineContext) -> None:
    """Validate ``[power]`` against the main model and its task."""
    _get_plan(context)


def run_stage(context: PipelineContext) -> None:
    """Estimate power, and write the ``power`` directory."""
    context.cache.run_step("power/tables", partial(_save_analysis, _get_plan(context), context.seed))


@memoize
def _get_plan(context: PipelineContext) -> PowerPlan:
    main_model, *_ = get_model_settings(context).values()
    with add_error_context(f"{context.study_path}: power"):
        return make_power_plan(main_model, context.study.power, context.study.design.events)


def _save_analysis(plan: PowerPlan, seed: int, staging_directory: Path) -> None:
    model_settings = dict(plan.model)
    model = model_settings.pop("model")
    analysis = estimate_power(model, model_settings=model_settings, seed=seed, **dict(plan.settings))
    save_power(analysis, staging_directory / "power")
