"""The loops over a participant's trials: the templates that `_numba_backend` compiles for each model.

Every model gets the same signatures, over flat arrays that it reads as its own records. A branch on a
placeholder in capitals is resolved at compile time.
"""

import math
from typing import Any

import numpy as np

lazy from mbfmri.behavior._records import copy_record, copy_to_stack, get_record

LOGLIK_SIGNATURE = "float64(float64[::1], float64[::1], float64[::1])"
SIMULATION_SIGNATURE = (
    "int64(float64[::1], int64[::1], boolean[::1], float64[:, ::1], int64[:, :, ::1], int64[:, ::1], "
    "int64[::1], npy_rng)"
)
FIELD_SIZE = 8  # bytes
MEMORY_SIZE = 16  # the numbers that an environment can keep between trials
_MAX_DIVISOR_PRODUCT = 1e150

# Placeholders. Each model compiles a copy of a loop with its own values.
start: Any = None
choose: Any = None
choose_second: Any = None
predict: Any = None
learn: Any = None
compute_choice_density: Any = None
select_choice: Any = None
score_responses: Any = None
draw_response: Any = None
begin_trial: Any = None
make_transition: Any = None
set_outcome: Any = None
skip_trial: Any = None
PARAMS_DTYPE: Any = None
TRIAL_DTYPE: Any = None
SIGNALS_DTYPE: Any = None
STATE_DTYPE: Any = None
RESPONSE_DEFAULTS: Any = None
TRIAL_SIZE = 0  # the length of one record in a flat array
SIGNALS_SIZE = 0
STATE_SIZE = 0
CHOICE_COUNT = 0  # the number of inputs that `choose` and `choose_second` predict
FIRST_CHOICE = ""  # the name of the input that `choose` predicts, if any
SECOND_CHOICE = ""
RESPONSE_COUNT = 0
OUTCOME_STEP = 0  # the number of responses that precede the outcome


def compute_loglik(flat_params: Any, flat_trials: Any, flat_signals: Any) -> float:
    """Compute the log-likelihood, which is -inf wherever it is undefined.

    If `flat_signals` has a record for each trial, it receives logp and the signals. Otherwise it must hold
    one record, which is only read.
    """
    trial_count = flat_trials.size // TRIAL_SIZE
    keeps_signals = flat_signals.size == trial_count * SIGNALS_SIZE
    flat_state = _allocate_zeros(STATE_SIZE)
    offset_sum = 0.0
    divisor_product = 1.0
    for index in range(trial_count):
        state = get_record(flat_state, STATE_DTYPE, 0)
        trial = copy_to_stack(get_record(flat_trials, TRIAL_DTYPE, index))
        params = get_record(flat_params, PARAMS_DTYPE, trial.condition_)
        if trial.reset_:
            start(state, params)
        if trial.omitted_:
            continue

        if CHOICE_COUNT >= 1:
            for option in range(len(state.first_prediction_)):
                state.first_prediction_[option] = 0.0
            choose(state, params, trial, state.first_prediction_)
        if CHOICE_COUNT == 2:
            for option in range(len(state.second_prediction_)):
                state.second_prediction_[option] = 0.0
            choose_second(state, params, trial, state.second_prediction_)
        if RESPONSE_COUNT:
            state.responses_ = RESPONSE_DEFAULTS[0]
            predict(state, params, trial, state.responses_)
        if trial.learns_:
            if keeps_signals:
                learn(state, params, trial, get_record(flat_signals, SIGNALS_DTYPE, index))
            else:
                # With a record on the stack, LLVM drops the signals that the state does not depend on.
                learn(state, params, trial, copy_to_stack(get_record(flat_signals, SIGNALS_DTYPE, 0)))

        # Scoring comes last, so that few values have to be saved across its calls to the math library.
        offset = 0.0
        divisor = 1.0
        scored_count = 0
        if CHOICE_COUNT >= 1 and trial[FIRST_CHOICE] >= 0:
            offset, divisor = compute_choice_density(state.first_prediction_, trial[FIRST_CHOICE])
            scored_count += 1
        if CHOICE_COUNT == 2 and trial[SECOND_CHOICE] >= 0:
            terms = compute_choice_density(state.second_prediction_, trial[SECOND_CHOICE])
            offset += terms[0]
            divisor *= terms[1]
            scored_count += 1
        if RESPONSE_COUNT:
            log_density, response_count = score_responses(state.responses_, trial)
            offset += log_density
            scored_count += response_count
        if state.invalid_:
            offset = -math.inf
            offset_sum = -math.inf

        if trial.counted_:
            offset_sum += offset
            divisor_product *= divisor
            if divisor_product > _MAX_DIVISOR_PRODUCT:
                offset_sum -= math.log(divisor_product)
                divisor_product = 1.0
        if keeps_signals:
            signals = get_record(flat_signals, SIGNALS_DTYPE, index)
            signals.logp = offset - math.log(divisor)
            signals.scored_ = scored_count
            signals.invalid_ = state.invalid_
    loglik = offset_sum - math.log(divisor_product)
    if not math.isfinite(loglik):
        return -math.inf
    return loglik


def simulate_trials(
    flat_params: Any,
    cells: Any,
    is_scored: Any,
    table: Any,
    outcomes: Any,
    key_fields: Any,
    outcome_fields: Any,
    rng: Any,
) -> int:
    """Replace the responses and outcomes in `cells` with those of an agent.

    Parameters
    ----------
    flat_params : ndarray of float64
        The records of the conditions.
    cells : ndarray of int64
        The bits of the records of all of a participant's trials.
    is_scored : ndarray of bool, shape (n_trials,)
        The trials that reach the model.
    table : ndarray, shape (n_trials, n_columns)
        The rows for the environment's functions.
    outcomes : ndarray of int64, shape (n_trials, n_keys, n_outcomes)
        The bits of each outcome, for each combination of the labels in `key_fields`.
    key_fields : ndarray of int, shape (n_key_inputs, 2)
        For each input that selects the outcomes, its offset in a record and its number of labels.
    outcome_fields : ndarray of int, shape (n_outcomes,)
        The offset of each outcome in a record. Offsets count units of eight bytes.
    rng : Generator

    Returns
    -------
    int
        The index of the trial on which the model became invalid, or -1.
    """
    flat_signals = _allocate_zeros(SIGNALS_SIZE)
    flat_states = _allocate_zeros(2 * STATE_SIZE)
    memory = _allocate_zeros(MEMORY_SIZE)
    for index in range(len(is_scored)):
        state = get_record(flat_states, STATE_DTYPE, 0)
        trial = get_record(cells, TRIAL_DTYPE, index)
        row = table[index]
        if not is_scored[index]:
            skip_trial(memory, row, trial)
            continue
        params = get_record(flat_params, PARAMS_DTYPE, trial.condition_)
        if trial.reset_:
            start(state, params)
        begin_trial(memory, row, trial)
        if trial.omitted_:
            continue

        if CHOICE_COUNT >= 1:
            for option in range(len(state.first_prediction_)):
                state.first_prediction_[option] = 0.0
            choose(state, params, trial, state.first_prediction_)
            if trial[FIRST_CHOICE] >= 0:
                trial[FIRST_CHOICE] = select_choice(state.first_prediction_, rng.random())
                if trial[FIRST_CHOICE] < 0:
                    return index
                make_transition(memory, row, trial)
        if CHOICE_COUNT == 2:
            for option in range(len(state.second_prediction_)):
                state.second_prediction_[option] = 0.0
            choose_second(state, params, trial, state.second_prediction_)
            if trial[SECOND_CHOICE] >= 0:
                trial[SECOND_CHOICE] = select_choice(state.second_prediction_, rng.random())
                if trial[SECOND_CHOICE] < 0:
                    return index

        for step in range(RESPONSE_COUNT + 1):
            if step == OUTCOME_STEP:
                _copy_outcomes(cells, index * TRIAL_SIZE, index, outcomes, key_fields, outcome_fields)
                set_outcome(memory, row, trial)
            if RESPONSE_COUNT:
                if step == RESPONSE_COUNT:
                    break
                # A response may depend on the earlier ones, so `predict` runs again from the same state.
                saved_state = get_record(flat_states, STATE_DTYPE, 1)
                if step == 0:
                    copy_record(state, saved_state)
                copy_record(saved_state, state)
                state.responses_ = RESPONSE_DEFAULTS[0]
                predict(state, params, trial, state.responses_)
                if not draw_response(step, state.responses_, trial, rng):
                    return index
        if trial.learns_:
            learn(state, params, trial, get_record(flat_signals, SIGNALS_DTYPE, 0))
        if state.invalid_:
            return index
    return -1


def _copy_outcomes(
    cells: Any, record_start: int, trial_index: int, outcomes: Any, key_fields: Any, outcome_fields: Any
) -> None:
    """Write the outcomes of a trial's choices into its record in `cells`, unless a choice is missing."""
    key = 0
    for index in range(len(key_fields)):
        code = cells[record_start + key_fields[index, 0]]
        if code < 0:
            return
        key = key * key_fields[index, 1] + code
    for index in range(len(outcome_fields)):
        cells[record_start + outcome_fields[index]] = outcomes[trial_index, key, index]


def _allocate_zeros(size: int) -> np.ndarray:
    """Call ``np.zeros`` under the options of a model's functions, so that numba compiles it once for both."""
    return np.zeros(size)
