"""Compiling a model's functions into the loops of `_trial_loops`.

The optimiser and the sampler call the result through one signature, so they are compiled once for all models.
The machine code is kept in numba's cache, under a name made from the model's code and record types.
"""

import hashlib
import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from types import FunctionType
from typing import Any

import numpy as np
lazy import numba
lazy from numba import types
lazy from numba.core.errors import NumbaError, TypingError
lazy from numba.extending import lower_cast

from mbfmri.behavior import _trial_loops
from mbfmri.behavior._introspection import copy_function, get_helper_function, get_outer_values, hash_value
from mbfmri.behavior.model import Record
from mbfmri.behavior.responses.base import DrawFunction, ScoreFunction
from mbfmri.behavior.spec import ModelSpec
from mbfmri.errors import InputError
from mbfmri.jit import can_cache

_HELPER_OPTIONS = {
    "boundscheck": True,
    "error_model": "numpy",
    "forceinline": True,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
_LOOP_OPTIONS = {"nogil": True, "error_model": "numpy"}
_compiled_loops: dict[str, Any] = {}
# By `CompiledModel._key`: the jitted copies of a model's functions, which its two loops share.
_dispatchers: dict[str, dict[FunctionType, Any]] = {}
_compile_lock = threading.Lock()


@dataclass(frozen=True)
class CompiledModel:
    """A model with the record types of one sample. It is compiled on first use.

    Attributes
    ----------
    spec : ModelSpec
    params_dtype, trial_dtype, signals_dtype, state_dtype : dtype
        The structured types of the arguments of the model's functions. All but the state have fields of
        eight bytes, so that they can be viewed as float64.
    option_counts : mapping of str to int
        The number of options of each choice input.
    """

    spec: ModelSpec
    params_dtype: np.dtype
    trial_dtype: np.dtype
    signals_dtype: np.dtype
    state_dtype: np.dtype
    option_counts: Mapping[str, int]

    @cached_property
    def _key(self) -> str:
        dtypes = (self.params_dtype, self.trial_dtype, self.signals_dtype, self.state_dtype)
        text = f"{self.spec.code_hash}{[dtype.descr for dtype in dtypes]}"
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    def compile(self) -> Any:
        """Return the model's `_trial_loops.compute_loglik`: from memory, from disk, or compiled now."""
        return self._get_loop(_trial_loops.compute_loglik, _trial_loops.LOGLIK_SIGNATURE, self._key, {})

    def compile_simulation(self, environment_functions: Mapping[str, FunctionType]) -> Any:
        """Return the model's `_trial_loops.simulate_trials`, with an environment's functions by name."""
        loop_key = f"{self._key}_{_hash_functions(tuple(environment_functions.values()))}"
        return self._get_loop(
            _trial_loops.simulate_trials, _trial_loops.SIMULATION_SIGNATURE, loop_key, environment_functions
        )

    def _get_loop(self, loop: Any, signature: str, loop_key: str, functions: Mapping[str, Any]) -> Any:
        with _compile_lock:
            if loop_key not in _compiled_loops:
                function = self._link_function(loop, self._collect_placeholders() | dict(functions), loop_key)
                _compiled_loops[loop_key] = self._compile_loop(function, signature)
        return _compiled_loops[loop_key]

    def _collect_placeholders(self) -> dict[str, Any]:
        spec = self.spec
        first_choice, second_choice, *_ = (*spec.rule_choices, "", "")
        score_responses = None
        draw_response = None
        outcome_step = 0
        for step, (name, response) in enumerate(spec.responses.items()):
            score_responses = _chain_score_functions(score_responses, response.make_score_function(name))
            draw_function = response.make_draw_function(name, spec.learns_from_missed)
            draw_response = _chain_draw_functions(draw_response, draw_function, step)
            if response.choice:
                outcome_step = step + 1
        return spec.functions | {
            "compute_choice_density": spec.choice_distribution.density_function,
            "select_choice": spec.choice_distribution.selection_function,
            "score_responses": score_responses,
            "draw_response": draw_response,
            "PARAMS_DTYPE": self.params_dtype,
            "TRIAL_DTYPE": self.trial_dtype,
            "SIGNALS_DTYPE": self.signals_dtype,
            "STATE_DTYPE": self.state_dtype,
            "RESPONSE_DEFAULTS": _make_response_defaults(spec, self.option_counts),
            "TRIAL_SIZE": _count_cells(self.trial_dtype),
            "SIGNALS_SIZE": _count_cells(self.signals_dtype),
            "STATE_SIZE": _count_cells(self.state_dtype),
            "CHOICE_COUNT": len(spec.rule_choices),
            "FIRST_CHOICE": first_choice,
            "SECOND_CHOICE": second_choice,
            "RESPONSE_COUNT": len(spec.responses),
            "OUTCOME_STEP": outcome_step,
        }

    def _compile_loop(self, function: FunctionType, signature: str) -> Any:
        _register_array_cast()
        try:
            return numba.njit(signature, cache=can_cache(function), **_LOOP_OPTIONS)(function)
        except NumbaError as error:
            raise InputError(
                f"{self.spec.name}: the model runs as Python but cannot be compiled. Use only numbers, "
                f"arrays, loops and plain functions. The compiler reports: {str(error)[:1500]}"
            ) from None

    def _link_function(self, function: Any, replacements: dict[str, Any], name_suffix: str) -> FunctionType:
        """Copy `function` so that it calls jitted copies of its helpers."""
        dispatchers = _dispatchers.setdefault(self._key, {})
        outer_values = get_outer_values(function) | replacements
        for name, value in outer_values.items():
            helper = get_helper_function(value)
            if helper is None:
                continue
            if helper not in dispatchers:
                linked_helper = self._link_function(helper, {}, name_suffix)
                dispatchers[helper] = numba.njit(**_HELPER_OPTIONS)(linked_helper)
            outer_values[name] = dispatchers[helper]
        # numba reloads cached code by its module's name, and a user's file is not an importable module.
        linked_function = copy_function(function, outer_values | {"__name__": __name__})
        linked_function.__qualname__ = f"{function.__name__}_{name_suffix}"
        return linked_function


def list_reserved_state_fields(spec: ModelSpec, option_counts: Mapping[str, int]) -> list[tuple[Any, ...]]:
    """List the fields of the state record that the loops use, given the size of each choice input."""
    fields: list[tuple[Any, ...]] = [("invalid_", np.int64)]
    for field_name, choice_name in zip(("first_prediction_", "second_prediction_"), spec.rule_choices):
        fields.append((field_name, float, (option_counts[choice_name],)))
    if spec.responses:
        fields.append(("responses_", _make_response_defaults(spec, option_counts).dtype))
    return fields


def _make_response_defaults(spec: ModelSpec, option_counts: Mapping[str, int]) -> np.ndarray:
    """Make the record that ``predict`` receives, in an array of shape (1,). A required field is NaN."""
    response_fields = []
    flat_defaults = []
    for name, response in spec.responses.items():
        fields = []
        for field_name, default in response.get_defaults().items():
            shape = (option_counts[str(response.choice)],) if field_name in response.option_fields else ()
            fields.append((field_name, float, shape))
            flat_defaults += np.full(shape, np.nan if default is None else default, float).ravel().tolist()
        response_fields.append((name, np.dtype(fields, align=True)))
    return np.frombuffer(np.array(flat_defaults), np.dtype(response_fields or float, align=True))


def _count_cells(dtype: np.dtype) -> int:
    """Count the elements of a flat array that hold one record of `dtype`."""
    return math.ceil(dtype.itemsize / _trial_loops.FIELD_SIZE)


@cache
def _hash_functions(functions: tuple[FunctionType, ...]) -> str:
    return hash_value(functions)[:12]


def _chain_score_functions(score_earlier: ScoreFunction | None, score_last: ScoreFunction) -> ScoreFunction:
    if score_earlier is None:
        return score_last

    def score_responses(responses: Record, trial: Record) -> tuple[float, int]:
        earlier_logp, earlier_count = score_earlier(responses, trial)
        last_logp, last_count = score_last(responses, trial)
        return earlier_logp + last_logp, earlier_count + last_count

    return score_responses


def _chain_draw_functions(draw_earlier: Any, draw_last: DrawFunction, last_step: int) -> Callable[..., bool]:
    def draw_first_response(step: int, responses: Record, trial: Record, rng: np.random.Generator) -> bool:
        return draw_last(responses, trial, rng)

    def draw_response(step: int, responses: Record, trial: Record, rng: np.random.Generator) -> bool:
        if step < last_step:
            return bool(draw_earlier(step, responses, trial, rng))
        return draw_last(responses, trial, rng)

    if draw_earlier is None:
        return draw_first_response
    return draw_response


@cache
def _register_array_cast() -> None:
    """Let ``state.q = array`` compile: numba copies arrays into records, but lacks the cast for it."""

    @lower_cast(types.Array, types.NestedArray)
    def cast_array(context: Any, builder: Any, array_type: Any, field_type: Any, value: Any) -> Any:
        if (array_type.dtype, array_type.ndim, array_type.layout) != (field_type.dtype, field_type.ndim, "C"):
            raise TypingError(
                f"a state of {field_type.dtype} is set to {array_type}. Write state.name[:] = ... instead."
            )
        return value
