"""References, labels, statistics as text, and the sentences on saved results that are given here."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import mbfmri
from mbfmri.behavior.binding import bind_model
from mbfmri.behavior.catalog import load_model
from mbfmri.behavior.definition import describe_definition, get_equations, omit_unused_clauses
from mbfmri.behavior.responses.catalog import LinearBallistic, RacingDiffusion, Wiener
from mbfmri.behavior.settings import FitSettings
from mbfmri.first_level.geometry import GeometrySummary
from mbfmri.first_level.settings import FirstLevelSettings
from mbfmri.report.labels import Labels
from mbfmri.report.methods.imported import describe_import
from mbfmri.report.methods.mcmc import describe_sampling
from mbfmri.report.methods.references import load_references
from mbfmri.report.methods.responses import describe_distributions
from mbfmri.report.methods.surfaces import describe_surface_fit
from mbfmri.report.reader import OutputReader
from mbfmri.report.results.models import list_population_findings
from mbfmri.report.statistics_text import format_p

CITATION = re.compile(r"[A-Z][\w-]+(?: et al\.| and [A-Z][\w-]+)?, (?:19|20)\d\d")
SAMPLING = {
    "parameter_names": ["alpha"],
    "formulas": {"alpha": "group"},
    "sd_groups": [],
    "chain_count": 4,
    "warmup_count": 400,
    "iteration_count": 1000,
    "draw_count": 1000,
    "max_r_hat": 1.002,
    "min_ess_bulk": 900,
    "unconverged_parameters": [],
    "unconverged_participants": [],
}
POPULATION = pd.DataFrame(
    {
        "parameter": "alpha",
        "term": ["Intercept", "group", "sd"],
        "contrast": [None, "patient - control", None],
        "link": "logit",
        "prior": "normal(mean=0, sd=1)",
        "mean": -0.5,
        "lower": -0.9,
        "upper": -0.1,
        "natural_mean": -0.12,
        "natural_lower": -0.2,
        "natural_upper": -0.03,
        "probability_positive": 0.01,
    }
)


def make_reader(directory, contents):
    """Write JSON and TSV `contents` by file name, and return a reader of them."""
    contents = {"provenance.json": {"stages": {}}} | contents
    for name, content in contents.items():
        path = directory / name
        path.parent.mkdir(exist_ok=True)
        if isinstance(content, pd.DataFrame):
            content.to_csv(path, sep="\t", index=False, na_rep="n/a")
        else:
            path.write_text(json.dumps(content))
    return OutputReader(directory, contents)


def make_mcmc_reader(directory, mean_loglik=-50.0, **changes):
    contents = {
        "behavior/comparison.tsv": pd.DataFrame({"model": ["q_learning"], "mean_loglik": mean_loglik}),
        "behavior/model.json": {"model": "q_learning"},
        "behavior/population.tsv": POPULATION,
        "behavior/posterior.json": SAMPLING | changes,
    }
    return make_reader(directory, contents)


def test_every_citation_in_the_methods_has_a_reference():
    paths = Path(mbfmri.__file__).parent.glob("report/methods/*.py")
    source = re.sub(r'"\n\s+f?"', "", "".join(path.read_text(encoding="utf-8") for path in paths))
    source += " ".join(response.description for response in (Wiener, RacingDiffusion, LinearBallistic))
    known_citations = [reference.citation for reference in load_references()]

    citations = set(CITATION.findall(source))

    assert len(citations) > 70
    assert [text for text in citations if not any(known.endswith(text) for known in known_citations)] == []


def test_each_citation_names_the_authors_of_its_reference():
    for reference in load_references():
        surnames = [author.partition(",")[0] for author in reference.authors]
        expected_authors = f"{surnames[0]} et al." if len(surnames) > 2 else " and ".join(surnames)

        assert reference.citation == f"{expected_authors}, {reference.year}"


def test_bibtex_is_ascii_with_distinct_keys():
    entries = [reference.to_bibtex() for reference in load_references()]

    assert "".join(entries).isascii()
    assert len({entry.splitlines()[0] for entry in entries}) == len(entries)


def test_reference_is_formatted_as_text_and_as_bibtex():
    (reference,) = [entry for entry in load_references() if entry.citation == "Müller, 2013"]

    assert reference.to_text() == (
        "Müller, U. K. (2013). Risk of Bayesian inference in misspecified models, and the sandwich "
        "covariance matrix. Econometrica, 81, 1805–1849. doi:10.3982/ECTA9097"
    )
    assert reference.to_bibtex().startswith(
        '@article{muller2013,\n  author = {M{\\"u}ller, U. K.},\n  title = {Risk of {Bayesian} inference'
    )


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("cue_x_rpe", "prediction error at cue"),
        ("split.ppi_cue_x_rpe", "PPI with prediction error at cue (GLM “split”)"),
        ("trans_x_derivative1", "trans_x_derivative1"),
        ("`group[hc]` - group[pt]", "healthy controls minus group pt"),
        ("drug[T.a]:rpe", "drug a (relative to the reference level) × prediction error"),
    ],
)
def test_term_is_put_into_words(term, expected):
    texts = {"rpe": "prediction error", "hc": "healthy controls"}
    labels = Labels(texts, event_names=frozenset(["cue"]), glm_names=frozenset(["split"]))

    assert labels.format_term(term) == expected


@pytest.mark.parametrize(
    ("p", "expected"),
    [(0.0004, "p < .001"), (0.0123, "p = .012"), (0.05, "p = .050"), (0.0496, "p = .0496"), (1, "p > .999")],
)
def test_p_is_rounded_without_crossing_the_significance_level(p, expected):
    assert format_p(p) == expected


def test_equations_omit_the_optional_clauses_of_unused_parameters():
    equations = omit_unused_clauses(load_model("q_learning").equations, ["alpha", "kappa", "alpha_cf"])

    assert re.findall(r"with ([a-z ]+),", equations) == ["two rates", "forgetting"]


def test_subclass_that_overrides_a_function_inherits_no_equations():
    base = load_model("q_learning")

    assert get_equations(type("Renamed", (base,), {})) == base.equations != ""
    assert get_equations(type("Changed", (base,), {"learn": staticmethod(print)})) == ""


@pytest.mark.parametrize(
    ("changes", "default_phrase", "changed_phrase"),
    [
        ({"chain_count": 6}, "in 4 chains", "in 6 chains"),
        ({"unconverged_parameters": ["alpha"]}, "chains met the", "chains did not meet the"),
        ({"formulas": {"alpha": "age"}}, "function of group", "function of age"),
    ],
)
def test_sampling_changes_its_sentence(tmp_path, changes, default_phrase, changed_phrase):
    settings = {"trajectories_from": "individual", "allow_unconverged": False}

    default_text = " ".join(describe_sampling(make_mcmc_reader(tmp_path), settings))
    changed_text = " ".join(describe_sampling(make_mcmc_reader(tmp_path, **changes), settings))

    assert default_phrase in default_text
    assert default_phrase not in changed_text
    assert changed_phrase in changed_text


def test_population_effect_is_a_finding_only_if_the_chains_converged(tmp_path):
    (converged,) = list_population_findings(make_mcmc_reader(tmp_path))
    (unconverged,) = list_population_findings(make_mcmc_reader(tmp_path, unconverged_parameters=["alpha"]))

    assert converged.statement == "The effect of patient minus control on alpha was credibly negative"
    assert (converged.effect.value, converged.effect.low, converged.effect.high) == (-0.12, -0.2, -0.03)
    assert converged.is_significant
    assert not unconverged.is_significant
    withheld_reader = make_mcmc_reader(tmp_path, mean_loglik=None, unconverged_parameters=["alpha"])
    assert list_population_findings(withheld_reader) == []


def test_import_says_how_the_trials_were_matched(tmp_path):
    record = {"source": "Stan", "table": True, "signals": ["rpe"], "parameters": None}
    record["is_joined_to_events"] = True
    trials = pd.DataFrame({"participant_id": ["sub-01"]})

    texts = []
    for verified_by in (["reward"], []):
        contents = {"behavior/imported.json": record | {"verified_by": verified_by}}
        reader = make_reader(tmp_path, contents | {"behavior/trials.tsv": trials})
        texts.append(" ".join(describe_import(reader)))

    assert "verified by the values of reward" in texts[0]
    assert "verified" not in texts[1]
    assert "by the order of the trials" in texts[1]


def test_contaminants_are_described_only_if_the_model_has_them():
    distribution = {"column": "rt", "has_choice": True, "description": "a Wiener process", "qualifiers": []}
    distribution |= {"has_missing_times": False, "has_deadline": True}

    texts = []
    for has_contaminants in (False, True):
        model = {"likelihood": {"distributions": [distribution | {"has_contaminants": has_contaminants}]}}
        texts.append(" ".join(describe_distributions(model, Labels())))

    assert "contaminants" not in texts[0]
    assert "uniform from zero to the deadline" in texts[1]


@pytest.mark.parametrize(
    ("settings", "expected_phrase", "absent_phrase"),
    [
        ({}, "not smoothed", "geodesic"),
        ({"smoothing_fwhm": 4}, "within each structure", "not smoothed"),
        ({"smoothing_fwhm": 4, "smooth_across_structures": True}, "across structures", "within each"),
    ],
)
def test_surface_smoothing_changes_its_sentence(settings, expected_phrase, absent_phrase):
    geometry = GeometrySummary(input_format="cifti", has_subcortex=True, mesh_origin="template")
    reader = SimpleNamespace(first_level_summaries=[SimpleNamespace(geometry=geometry)], space_label="fsLR")

    text = " ".join(describe_surface_fit(reader, FirstLevelSettings(**settings)))

    assert expected_phrase in text
    assert absent_phrase not in text


@pytest.mark.parametrize(("used", "unused"), [("hyperbolic", "exponential"), ("exponential", "hyperbolic")])
def test_equations_state_only_the_selected_discounting(used, unused):
    offers = {"amount_sooner": 10, "delay_sooner": 0, "amount_later": 20, "delay_later": [5, 90]}
    trials = pd.DataFrame(offers).assign(participant_id="sub-01", choice=[1, 0])
    settings = FitSettings.parse({"model": "delay_discounting", "options": {"discounting": used}})

    equations = describe_definition(bind_model(trials, settings))["equations"]

    assert used in equations
    assert unused not in equations
