"""Signals and parameters that were fitted elsewhere."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from studies import make_trials, read_tsv, write_tsv

from mbfmri import InputError, design_matrices, import_signals, load_results
from mbfmri.design.trials import compute_missed_fraction, find_missed_rows

SECTIONS = """\
[behavior]
table = "signals.tsv"
parameters = "parameters.tsv"
source = "a model fitted in Stan"
[[design.events]]
name = "cue"
modulators = ["surprise"]
"""


def make_events(trial_count=30):
    events = make_trials(trial_count=trial_count).drop(columns="value")
    return events.assign(trial=np.arange(1, trial_count + 1))


def make_signals(events, columns=("trial",)):
    return events[list(columns)].assign(surprise=np.sin(events["onset"]))


def test_a_study_runs_on_imported_values(study):
    tables = []
    for number in range(1, 5):
        events = make_trials(number)
        study.add_run(f"sub-0{number}_task-x", events=events)
        write_tsv(events.drop(columns="value"), study.get_events_path(f"sub-0{number}_task-x"))
        tables.append(events[["onset"]].assign(participant_id=f"0{number}", surprise=events["value"]))
    write_tsv(pd.concat(tables).sample(frac=1, random_state=0), study.directory / "signals.tsv")
    parameters = pd.DataFrame({"participant_id": ["04", "03", "02", "01"], "alpha": [0.4, 0.3, 0.2, 0.1]})
    write_tsv(parameters, study.directory / "parameters.tsv")
    analyses = """\
[[test]]
name = "alpha"
values = "alpha"
against = 0
[[test]]
name = "surprise"
table = "trials"
values = "surprise"
against = 0
[[group]]
name = "slope"
effect = "cue_x_surprise"
formula = "alpha"
inference = "fdr"
variance = "equal"
"""

    study.write_file(SECTIONS + analyses).run_command("run")

    assert study.read_map("cue_x_surprise").mean() == pytest.approx(3, abs=0.5)
    results = load_results(study.output_directory)
    assert list(results.parameters["alpha"]) == [0.1, 0.2, 0.3, 0.4]
    np.testing.assert_array_equal(results.trials["surprise"], pd.concat(tables)["surprise"])
    assert read_tsv(study.output_directory / "behavior/tests.tsv")["estimate"][0] == pytest.approx(0.25)
    methods = (study.output_directory / "methods.md").read_text()
    assert "signals (surprise) of 4 participants were imported from a model fitted in Stan" in methods
    assert "verified by the values of onset" in methods

    (events,) = import_signals(make_trials(1).drop(columns="value"), tables[0])
    (design,) = design_matrices([events], 2.0, 100, [{"name": "cue", "modulators": ["surprise"]}])
    np.testing.assert_allclose(study.read_design("sub-01_task-x")["cue_x_surprise"], design["cue_x_surprise"])


def test_a_column_of_ids_is_not_an_imported_value(study):
    events = make_events()
    study.add_run(events=events, beta=0)
    write_tsv(make_signals(events, ["onset"]).assign(subject="01"), study.directory / "signals.tsv")
    write_tsv(pd.DataFrame({"subject": ["01"], "alpha": [0.1]}), study.directory / "parameters.tsv")

    study.write_file(SECTIONS, 'participant_column = "subject"').run_command("fit")
    study.run_command("report")

    methods = (study.output_directory / "methods.md").read_text()
    assert "signals (surprise)" in methods
    assert "estimates (alpha)" in methods


def test_ids_without_leading_zeros_get_one_error(study):
    study.add_run("sub-01_task-x", beta=0).add_run("sub-02_task-x", beta=0)
    tables = [make_signals(make_trials(number), ["onset"]).assign(participant_id=number) for number in (1, 2)]
    write_tsv(pd.concat(tables), study.directory / "signals.tsv")
    study.write_file(SECTIONS.replace('parameters = "parameters.tsv"\n', ""))

    printed = study.assert_input_error("leading zeros", command="check")

    assert printed.count("error:") == 1


def test_a_shifted_table_gets_one_error(study):
    events = make_events()
    study.add_run(events=events, beta=0)
    signals = make_signals(events, ["trial", "choice"]).assign(participant_id="01")
    write_tsv(signals.assign(choice=np.roll(signals["choice"], 1)), study.directory / "signals.tsv")
    study.write_file(SECTIONS.replace('parameters = "parameters.tsv"\n', ""))

    printed = study.assert_input_error("signals.tsv, line", "do not match", command="check")

    assert printed.count("do not match") == 1


@pytest.mark.parametrize(
    ("change_table", "expected"),
    [
        (lambda table: table.drop(columns="trial").iloc[1:], "29 trials of sub-01"),
        (lambda table: table.assign(trial=table["trial"] + 1), "has no such trial"),
        (lambda table: table.assign(trial=table["trial"] - 1), "has no such trial"),
        (lambda table: table.iloc[:-1], "has no such trial"),
        (lambda table: pd.concat([table, table.iloc[:1].assign(trial=31)]), "trial 31 of sub-01 is not in"),
    ],
)
def test_a_table_that_may_not_line_up_is_rejected(change_table, expected):
    events = make_events()

    with pytest.raises(InputError, match=expected):
        import_signals(events, change_table(make_signals(events)))


def test_a_table_may_omit_missed_trials_but_not_renumber_the_rest_unverified():
    events = make_events()
    events["choice"] = events["choice"].where(events["trial"] != 5)
    signals = make_signals(events)[events["choice"].notna()]

    with pytest.warns(RuntimeWarning, match="by number only"):
        (joined,) = import_signals(events, signals)

    np.testing.assert_array_equal(joined["surprise"], np.sin(events["onset"]).where(events["trial"] != 5))
    with pytest.raises(InputError, match="nothing shows that the omitted"):
        import_signals(events, signals.assign(trial=np.arange(1, 30)))


def make_session(has_trial_numbers):
    """Return two runs with a cue and an outcome in each trial and three misses, and a row for each trial."""
    runs = []
    tables = []
    for run, missed_numbers in [(1, [5, 6]), (2, [1])]:
        cues = make_trials(run).drop(columns="value").assign(trial=np.arange(1, 31))
        cues["choice"] = cues["choice"].mask(cues["trial"].isin(missed_numbers))
        outcomes = cues.assign(onset=cues["onset"] + 2, trial_type="outcome", choice=np.nan)
        events = pd.concat([cues, outcomes]).sort_values("onset", ignore_index=True)
        runs.append(events if has_trial_numbers else events.drop(columns="trial"))
        tables.append(make_signals(cues, ["trial", "onset", "choice"]).assign(run=run))
    return runs, pd.concat(tables, ignore_index=True)


@pytest.mark.filterwarnings("ignore:table matches the events by number only")
@pytest.mark.parametrize("has_trial_numbers", [True, False])
@pytest.mark.parametrize(
    ("omits_missed", "columns"),
    [
        (False, "row"),
        (False, "run row"),
        *product([False, True], ["run trial", "run onset", "choice", "trial choice", "run row choice"]),
    ],
)
def test_common_layouts_of_a_fit_reach_their_own_trials(has_trial_numbers, omits_missed, columns):
    runs, table = make_session(has_trial_numbers)
    answered_signals = table.dropna(subset="choice")["surprise"]
    if omits_missed:
        table = table.dropna(subset="choice")
    table = table.assign(row=np.arange(1, len(table) + 1))[[*columns.split(), "surprise"]]

    joined = import_signals(runs, table.rename(columns={"row": "trial"}), rows="trial_type == 'cue'")

    events = pd.concat(joined, ignore_index=True)
    missed_by_run = [find_missed_rows(run, condition=None) for run in joined]
    is_missed = np.concatenate([is_run_missed for is_run_missed, _ in missed_by_run])
    np.testing.assert_array_equal(events["surprise"][~is_missed], np.repeat(answered_signals, 2))
    assert [compute_missed_fraction(*result) for result in missed_by_run] == [2 / 30, 1 / 30]


@pytest.mark.parametrize("has_trial_numbers", [True, False])
@pytest.mark.parametrize("columns", ["", "run", "trial"])
def test_a_table_that_only_the_order_of_its_rows_aligns_is_rejected(has_trial_numbers, columns):
    runs, table = make_session(has_trial_numbers)
    swapped_runs = table.sort_values("run", ascending=False, kind="stable")[[*columns.split(), "surprise"]]

    with pytest.raises(InputError, match="nothing shows that the rows of sub-01 line up"):
        import_signals(runs, swapped_runs, rows="trial_type == 'cue'")


def test_a_gap_in_the_trial_numbers_needs_events_with_the_same_gap():
    events = make_events().drop(index=4)
    signals = make_signals(make_events().drop(index=9))

    with pytest.raises(InputError, match="the trial numbers have a gap"):
        import_signals(events.drop(columns="trial"), signals)


def test_a_gap_between_runs_is_accepted_if_the_table_names_the_runs():
    runs, table = make_session(has_trial_numbers=False)
    table["trial"] += 100 * table["run"]

    with pytest.warns(RuntimeWarning, match="by number only"):
        joined_runs = import_signals(runs, table[["run", "trial", "surprise"]], rows="trial_type == 'cue'")

    cues = pd.concat(joined_runs).query("trial_type == 'cue'")
    np.testing.assert_allclose(cues["surprise"], np.sin(cues["onset"]))
    with pytest.raises(InputError, match="the trial numbers have a gap"):
        import_signals(runs, table[["trial", "surprise"]], rows="trial_type == 'cue'")


def test_a_truncated_table_is_not_taken_for_one_without_missed_trials():
    runs, table = make_session(has_trial_numbers=False)

    with pytest.raises(InputError, match="nothing shows that the omitted"):
        import_signals(runs, table[["surprise"]].iloc[:-3], rows="trial_type == 'cue'")


def test_rows_that_merge_a_missed_trial_with_the_previous_one_are_rejected():
    runs, table = make_session(has_trial_numbers=False)

    with pytest.raises(InputError, match="leaves out this missed trial"):
        import_signals(runs, table.dropna(subset="choice"), rows="choice.notna()")


def test_signals_reach_every_row_of_a_trial_in_each_run():
    cues = make_events(10)
    outcomes = cues.assign(onset=cues["onset"] + 2, trial_type="outcome")
    events = pd.concat([cues, outcomes]).sort_values("onset", ignore_index=True)
    signals = pd.DataFrame({"trial": np.arange(1, 21), "surprise": np.arange(20.0)})

    with pytest.warns(RuntimeWarning, match="by number only"):
        _, second_run = import_signals([events, events], signals)

    np.testing.assert_array_equal(second_run["surprise"], np.repeat(np.arange(10.0, 20), 2))


def test_keys_of_a_fit_need_a_model(study):
    study.write_file('[behavior]\ntable = "signals.tsv"\nmethod = "mle"')

    study.assert_input_error("behavior.model: this key is required with method", command="check")
