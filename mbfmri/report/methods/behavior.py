"""The methods of the behavioural model: its parameters, its fit and its comparison with others."""

from pathlib import PurePath
from typing import Any

import pandas as pd

from mbfmri.behavior.mcmc.settings import SamplerSettings
from mbfmri.behavior.results import has_measures
from mbfmri.report.formatting import format_count, format_range, join_with_and
from mbfmri.report.labels import Labels, get_labels
from mbfmri.report.methods.mcmc import describe_cross_validation, describe_sampling
from mbfmri.report.methods.references import MODELS
from mbfmri.report.methods.responses import (
    describe_distributions,
    describe_missed_trials,
    describe_sample,
    has_responses,
)
from mbfmri.report.population import has_cross_validation
from mbfmri.report.reader import OutputReader

# The keys of [behavior] that a comparison model of another class does not inherit.
_MODEL_SPECIFIC_KEYS = ("inputs", "options", "by", "fixed", "priors", "bounds")
_PROPER_ADJECTIVES = ("Bayesian", "Kalman", "Pavlovian")
_SETTING_NAMES = {
    "inputs": "the inputs",
    "options": "the options",
    "fixed": "fixed values",
    "by": "separate values",
}
_ESTIMATORS = {
    "mle": "by maximum likelihood",
    "map": "as maximum a posteriori estimates",
    "hierarchical": "hierarchically, by expectation-maximisation (Huys et al., 2011)",
}


def describe_modeling(reader: OutputReader) -> list[list[str]]:
    """Return paragraphs of sentences on the model, its estimation and its comparison with other models."""
    settings = reader.get_settings("fit", "behavior")
    if not settings:
        return []
    labels = get_labels(reader)
    model = reader.read_json("behavior/model.json")
    parameters = reader.read_table("behavior/parameters.tsv")
    participant_count = format_count(len(parameters), "participant")
    trial_counts = format_range(parameters["n_trials"])
    main_model = reader.read_json("behavior/models.json")[model["model"]]
    definition = [
        describe_sample(
            main_model, participant_count, trial_counts, _describe_model(settings, labels), labels
        ),
        *_describe_equations(main_model),
        *describe_distributions(main_model, labels),
        _describe_free_parameters(model["parameters"], main_model, settings, labels),
        *_describe_constraints(settings, labels),
    ]
    if has_responses(main_model) and (parameters["n_missed"].any() or main_model["scores_unfinished_trials"]):
        definition.append(describe_missed_trials(main_model))
    definition += _describe_reset(reader, settings["reset"])

    estimation = []
    if reader.has_file("behavior/population.tsv"):
        estimation += describe_sampling(reader, settings)
    elif model["parameters"]:
        estimation.append(_describe_estimation(settings, labels))
    recovery_settings = reader.get_settings("recover", "recover")
    if recovery_settings:
        agent_count = recovery_settings["agents"]
        estimation.append(f"Parameter recovery was assessed in {agent_count} simulated agents.")
    comparison = _describe_comparison(reader, settings, model["model"]) if settings["compare"] else []
    return [definition, estimation, comparison]


def _describe_model(settings: dict[str, Any], labels: Labels) -> str:
    label = labels.format_name(settings.get("name") or PurePath(settings["model"]).name)
    description = MODELS.get(settings["model"], "a model written for this study")
    return f"{description}, referred to as “{label}”"


def _describe_equations(model: dict[str, Any]) -> list[str]:
    equations = model.get("equations")
    if not equations:
        return []
    notation = ", in which += denotes an increment" if "+=" in equations else ""
    return [f"It was defined by the following equations{notation}: {equations.rstrip('.')}."]


def _describe_reset(reader: OutputReader, reset: str | None) -> list[str]:
    if reset:
        return [f"The model's state was reset at the start of each {get_labels(reader).format_name(reset)}."]
    trials = reader.read_table("behavior/trials.tsv")
    if "run_index" in trials and trials["run_index"].nunique() > 1:
        return ["Each participant's runs were modelled as one continuous sequence of trials."]
    return []


def _describe_free_parameters(
    free_parameters: dict[str, dict[str, Any]],
    model: dict[str, Any],
    settings: dict[str, Any],
    labels: Labels,
) -> str:
    uses_priors = settings["method"] == "map" and not settings["parameters"]
    phrases = []
    for name, parameter in free_parameters.items():
        details = []
        meaning = labels.texts.get(name) or _lower_initial(model.get("descriptions", {}).get(name, ""))
        if meaning:
            details.append(meaning)
        if name not in model.get("unbounded_parameters", ()):
            details.append(f"range {parameter['low']:g} to {parameter['high']:g}")
        if uses_priors and parameter["prior"]:
            details.append(f"prior {parameter['prior']}")
        phrases.append(f"{name} ({'; '.join(details)})" if details else name)
    if not phrases:
        return "The model had no free parameters."
    return f"The free {'parameters were' if len(phrases) > 1 else 'parameter was'} {join_with_and(phrases)}."


def _lower_initial(description: str) -> str:
    if description[1:2].isupper() or description.startswith(_PROPER_ADJECTIVES):
        return description
    return description[:1].lower() + description[1:]


def _describe_constraints(settings: dict[str, Any], labels: Labels) -> list[str]:
    sentences = []
    if settings["fixed"]:
        sentences.append(f"We fixed {_format_assignments(settings['fixed'])}.")
    if settings["options"]:
        sentences.append(f"The model's options were {_format_assignments(settings['options'])}.")
    for name, columns in settings["by"].items():
        sentences.append(
            f"A separate value of {labels.format_name(name)} was estimated for each level of "
            f"{labels.format_names(columns)}."
        )
    return sentences


def _format_assignments(values: dict[str, Any]) -> str:
    return join_with_and(f"{name} = {value}" for name, value in values.items())


def _describe_estimation(settings: dict[str, Any], labels: Labels) -> str:
    if settings["parameters"]:
        return "The parameters' values were supplied, and were not estimated here."
    clauses = [f"Parameters were fitted to each participant's data {_ESTIMATORS[settings['method']]}"]
    if settings["pool_by"]:
        clauses.append(f"with a prior for each {labels.format_name(settings['pool_by'])}")
    if settings["separately"]:
        clauses.append(f"separately for each level of {labels.format_name(settings['separately'])}")
    if settings["optimizer"] == "differential_evolution":
        clauses.append(
            f"by differential evolution (population {settings['population']}, "
            f"{settings['generations']} generations)"
        )
    else:
        clauses.append(f"from {format_count(settings['starts'], 'random starting point')}")
    return ", ".join(clauses) + "."


def _describe_comparison(reader: OutputReader, settings: dict[str, Any], main_label: str) -> list[str]:
    comparison_models = reader.read_json("behavior/models.json")
    main_model = comparison_models.pop(main_label)
    labels = get_labels(reader)
    descriptions = [_describe_model(entry, labels) for entry in settings["compare"]]
    sentences = [f"The model was compared with {'; and with '.join(descriptions)}."]
    stated_equations = {main_model.get("equations")}
    for label, model in comparison_models.items():
        sentences.append(_describe_comparison_model(labels.format_name(label), model, main_model))
        if model.get("equations") not in stated_equations:
            stated_equations.add(model["equations"])
            sentences += _describe_equations(model)

    sentences.append("All other settings were those of the main model, where they applied.")
    comparison = reader.read_table("behavior/comparison.tsv")
    if not has_measures(comparison):
        return [*sentences, "The models were not compared, because not all chains converged."]
    if has_cross_validation(comparison):
        sentences += describe_cross_validation(comparison)
    else:
        sentences += _describe_model_selection(comparison)
    if not reader.read_table("behavior/likelihood_ratios.tsv").empty:
        sentences.append(_describe_likelihood_ratio_test(settings["likelihood_ratio"]))
    return sentences


def _describe_model_selection(comparison: pd.DataFrame) -> list[str]:
    evidence = "−BIC / 2 as the log evidence"
    if comparison["protected_exceedance_laplace"].notna().all():
        evidence = "the Laplace approximation of each participant's model evidence"
    return [
        f"Models were compared by random-effects Bayesian model selection (Rigoux et al., 2014), "
        f"using {evidence}.",
        (
            "A model was preferred if its protected exceedance probability was above .95, both among all "
            "models and against each other model alone."
        ),
    ]


def _describe_comparison_model(label: str, model: dict[str, Any], main_model: dict[str, Any]) -> str:
    """List a model's free parameters, its fixed values, and its settings that differ from `main_model`'s."""
    is_other_class = model["model"] != main_model["model"]
    phrases = []
    for key, value in model["settings"].items():
        if key in SamplerSettings.model_fields and model["settings"]["method"] != "mcmc":
            continue
        differs = value != main_model["settings"][key]
        if is_other_class and key in _MODEL_SPECIFIC_KEYS:
            differs = bool(value)
        if differs or (key == "fixed" and value):
            phrases.append(_format_setting(key, value))
    names = model["free_parameters"]
    parameters = f"the free parameter{'s' if len(names) > 1 else ''} {join_with_and(names)}"
    sentence = f"The model “{label}” had {parameters if names else 'no free parameters'}"
    return f"{sentence}, with {'; '.join(phrases)}." if phrases else f"{sentence}."


def _format_setting(key: str, value: Any) -> str:
    """Format one of a model's settings as a phrase, such as "fixed values w = 0"."""
    setting_name = _SETTING_NAMES.get(key, key)
    if value is None or value == {}:
        return f"no {setting_name.removeprefix('the ')}"
    if key == "method":
        return f"estimation {_ESTIMATORS.get(value, 'by MCMC')}"
    if not isinstance(value, dict):
        return f"{key} = {value}"
    phrases = []
    for name, entry in value.items():
        if key == "bounds":
            phrases.append(f"{name} from {entry[0]:g} to {entry[1]:g}")
        elif key == "by":
            phrases.append(f"{name} by {join_with_and(entry)}")
        elif key == "population_priors":
            phrases += [f"{kind} of {name} = {prior}" for kind, prior in entry.items() if prior]
        elif isinstance(entry, list):
            phrases.append(f"{name} = {join_with_and(entry)}")
        else:
            phrases.append(f"{name} = {entry}")
    return f"{setting_name} {join_with_and(phrases)}"


def _describe_likelihood_ratio_test(method: str) -> str:
    if method == "mean":
        return (
            "For nested models, the mean likelihood-ratio statistic was referred to the chi-square "
            "distribution of one participant (Tobia et al., 2016)."
        )
    return (
        "For nested models, the likelihood-ratio statistic was summed over participants and divided by "
        "its mean in simulations from the smaller model (a bootstrap Bartlett correction; Rocke, 1989), "
        "with degrees of freedom matched to the simulated variance (Satterthwaite, 1946)."
    )
