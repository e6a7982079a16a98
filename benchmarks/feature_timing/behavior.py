"""The features that need no images: models, fitting methods, behavioural tests, recovery and power."""

from feature_timing.inputs import MODEL_SIZES, TABLE_SIZES
from feature_timing.timing import Setup, make_stage_feature
from mbfmri.behavior.catalog import MODELS

MODEL_PREFIX = "model: "
_PARAMETERS = "behavior/parameters.tsv"
_OPTION_COUNTS = {"kalman_bandit": 4, "rlwm": 3}  # more than two options must be declared

_PARTICIPANTS = Setup('[data]\nparticipants = "$inputs/participants$size.tsv"\n', TABLE_SIZES)
_TRIALS = _PARTICIPANTS.extend("""
[behavior]
model = "q_learning"
table = "$inputs/trials$size.tsv"
starts = 5
""")
_FITTED = _TRIALS.extend("", "fit")

# Keys of [behavior], and the file that they must produce.
_FIT_VARIANTS = {
    "maximum likelihood": ('method = "mle"', _PARAMETERS),
    "empirical Bayes": ('method = "hierarchical"', _PARAMETERS),
    "differential evolution": ('optimizer = "differential_evolution"\npopulation = 30', _PARAMETERS),
    "MCMC": ('method = "mcmc"\nformula = "group"', "behavior/population.tsv"),
    "model comparison": ('compare = ["pearce_hall"]', "behavior/comparison.tsv"),
    "likelihood ratio": (
        'compare = [{ model = "q_learning", name = "nested", fixed = { alpha = 0.5 } }]',
        "behavior/likelihood_ratios.tsv",
    ),
}
# Keys of [[test]].
_PARAMETER_TESTS = {
    "t, of parameters": 'values = "alpha"\nbetween = "group"',
    "reliability": 'kind = "reliability"\nvalues = "alpha"',
}
_REGRESSION_KEYS = 'values = "rating"\nformula = "condition + group"'
_RATING_TESTS = {
    "t": 'values = "rating"\nbetween = "group"',
    "mann_whitney": 'values = "rating"\nbetween = "group"',
    "wilcoxon": 'values = "rating"\nwithin = "condition"',
    "anova": 'values = "rating"\nbetween = "group"\nwithin = "condition"',
    "bayes_factor": 'values = "rating"\nbetween = "group"',
    "correlation": 'values = "rating"\nagainst = "age"',
    "mixed": _REGRESSION_KEYS,
    "bayesian": f"{_REGRESSION_KEYS}\ndraws = 200\nchains = 2",
}
_RECOVERY_SECTION = "[recover]\nagents = $size\npredictive_simulations = 5"
_POWER = Setup(
    """
[behavior]
model = "q_learning"
starts = 5
[power]
agents = $size
trials = [120]
participants = [20, 50]
simulations = 200
""",
    TABLE_SIZES,
)


def generate_features():
    """Yield each `Feature`, in the order of the table."""
    for model_name in MODELS:
        setup = Setup(_format_model_section(model_name), MODEL_SIZES)
        yield make_stage_feature(MODEL_PREFIX + model_name, "fit", setup, "", _PARAMETERS)
    for name, (keys, outputs) in _FIT_VARIANTS.items():
        yield make_stage_feature(f"fit: {name}", "fit", _TRIALS, keys, outputs)

    for name, keys in _PARAMETER_TESTS.items():
        section = f'[[test]]\nname = "x"\n{keys}'
        yield make_stage_feature(f"test: {name}", "fit", _FITTED, section, "behavior/test-x.tsv")
    for kind, keys in _RATING_TESTS.items():
        section = f'[[test]]\nname = "x"\nkind = "{kind}"\ntable = "$inputs/ratings$size.tsv"\n{keys}'
        yield make_stage_feature(f"test: {kind}", "run", _PARTICIPANTS, section, "behavior/test-x.tsv")

    yield make_stage_feature("recover, with its report", "recover", _FITTED, _RECOVERY_SECTION, "**/recover*")
    yield make_stage_feature("power, with its report", "power", _POWER, "", "power/power.tsv")


def _format_model_section(model_name):
    table_path = f"$inputs/models/{model_name}${{size}}.tsv"
    section = f'[behavior]\nmodel = "{model_name}"\ntable = "{table_path}"\nstarts = 5\n'
    if model_name in _OPTION_COUNTS:
        section += f"choice_labels = {list(range(1, _OPTION_COUNTS[model_name] + 1))}\n"
    return section
