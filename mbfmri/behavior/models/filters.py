"""Bayesian filters that track a changing quantity, and their uncertainty about it.

`Model` documents the methods that they define, and docs/model-catalog.md their equations.
"""

from collections.abc import Collection, Mapping

import numpy as np

from mbfmri.behavior.model import Labels, Model, Number, Offered, OptionValue, Parameter, Record
from mbfmri.behavior.models.declarations import (
    check_default_scale,
    check_positive_options,
    compute_logistic,
)
from mbfmri.behavior.priors import Beta, Gamma, Normal
from mbfmri.behavior.responses.catalog import Gaussian
from mbfmri.errors import InputError
lazy from mbfmri.behavior.encoding import EncodedTrials

MAX_HGF_LOGIT = float(np.log(0.999 / 0.001))  # the HGF Toolbox clips predictions to 0.001 and 0.999
PREDICTED_OUTCOME = Labels(values=(0, 1), optional=True)


class KalmanBandit(Model):
    """A Kalman filter for each arm of a restless bandit (Daw et al., 2006)."""

    task = "restless_bandit"
    equations = (
        "m starts at mean0 and v at sd0²; P = softmax(beta m); chosen arm: K = v / (v + noise_sd²), "
        "m += K (reward − m), v *= 1 − K; all arms: m = decay m + (1 − decay) center, "
        "v = decay² v + diffusion_sd²"
    )
    learns_from_missed = True
    outcomes = ("reward",)
    inputs = {"choice": Labels(), "reward": Number(allow_missing=True), "offered": Offered(optional=True)}
    options = {"noise_sd": 4.0}
    parameters = {
        "decay": Parameter(0, 1, Beta(9, 1.5), "Retention of each mean's distance from the center"),
        "center": Parameter(0, 100, Normal(50, 15), "Value toward which the means decay"),
        "beta": Parameter(0, 2, Gamma(2, 0.1), "Inverse temperature, per point"),
        "mean0": Parameter(0, 100, Normal(50, 20), "Initial mean of every arm"),
        "sd0": Parameter(0, 50, Gamma(3, 2), "Initial SD of every arm"),
        "diffusion_sd": Parameter(0, 50, Gamma(3, 1.5), "Believed SD of the random walk's steps"),
    }
    signals = {
        "q_chosen": "Mean of the chosen arm, before the update",
        "uncertainty": "SD of the belief about the chosen arm, before the update",
        "kalman_gain": "Learning rate of the chosen arm",
        "rpe": "Reward prediction error",
        "exploration": "1 if another arm on offer had a higher mean, else 0",
    }

    @classmethod
    def review(
        cls, encoded: EncodedTrials, options: Mapping[str, OptionValue], user_options: Collection[str]
    ) -> None:
        check_positive_options(options, "noise_sd")
        remedy = "Rescale the rewards to 0 to 100, or set noise_sd and every parameter's prior and bounds."
        check_default_scale(encoded, "reward", (20, 150), "noise_sd", user_options, remedy)

    @staticmethod
    def start(state: Record, params: Record) -> None:
        state.mean = np.full(params.n_choice, params.mean0)
        state.variance = np.full(params.n_choice, params.sd0**2)

    @staticmethod
    def choose(state: Record, params: Record, trial: Record, logits: Record) -> None:
        for arm in range(len(logits)):
            logits[arm] = params.beta * state.mean[arm] if trial.offered[arm] else -np.inf

    @staticmethod
    def learn(state: Record, params: Record, trial: Record, signals: Record) -> None:
        if trial.choice >= 0:
            signals.q_chosen = state.mean[trial.choice]
            signals.uncertainty = np.sqrt(state.variance[trial.choice])
            signals.exploration = 0.0
            for arm in range(params.n_choice):
                if trial.offered[arm] and state.mean[arm] > signals.q_chosen:
                    signals.exploration = 1.0
        if trial.choice >= 0 and not np.isnan(trial.reward):
            variance = state.variance[trial.choice]
            signals.kalman_gain = variance / (variance + params.noise_sd**2)
            signals.rpe = trial.reward - signals.q_chosen
            state.mean[trial.choice] += signals.kalman_gain * signals.rpe
            state.variance[trial.choice] *= 1 - signals.kalman_gain
        for arm in range(params.n_choice):
            state.mean[arm] = params.decay * state.mean[arm] + (1 - params.decay) * params.center
            state.variance[arm] = params.decay**2 * state.variance[arm] + params.diffusion_sd**2


class BinaryHGF(Model):
    """The three-level hierarchical Gaussian filter for binary outcomes (Mathys et al., 2011)."""

    task = "volatile_outcomes"
    equations = (
        "prediction = logistic(mu2); delta1 = outcome − prediction; v = exp(kappa mu3 + omega2); "
        "1 / var2′ = 1 / (var2 + v) + prediction (1 − prediction); mu2′ = mu2 + var2′ delta1; "
        "mu3 is updated by the volatility prediction error, with a step variance of exp(omega3); "
        "P(choice = 1) = logistic(zeta logit(prediction))"
    )
    learns_from_missed = True
    outcomes = ()
    inputs = {"choice": PREDICTED_OUTCOME, "outcome": Labels(like="choice", ends_trial=True)}
    options = {
        "variant": ("ehgf", "hgf"),
        "kappa": 1.0,
        "mu2_0": 0.0,
        "mu3_0": 1.0,
        "var2_0": 0.1,
        "var3_0": 1.0,
    }
    parameters = {
        "omega2": Parameter(-12, 4, Normal(-3, 2), "Tonic log volatility of the second level"),
        # Choices barely constrain omega3, and the third level's signals grow with exp(omega3). Under a wider
        # prior, or the logit link's population priors, a few high draws would dominate their average.
        "omega3": Parameter(-14, 4, Normal(-6, 1), "Log step variance of the third level", link="identity"),
        "zeta": Parameter(0, 100, Gamma(1.5, 2.5), "Inverse decision noise"),
    }
    signals = {
        "prediction": "Probability of the outcome 1, before it is seen",
        "var1": "Variance of the outcome under the prediction",
        "delta1": "Outcome prediction error",
        "epsilon2": "Precision-weighted outcome prediction error: the update of mu2",
        "mu2": "Mean of the outcome's logit, after the update",
        "var2": "Variance of the outcome's logit, after the update",
        "delta2": "Volatility prediction error",
        "epsilon3": "Precision-weighted volatility prediction error",
        "mu3": "Mean of the log volatility, after the update",
        "var3": "Variance of the log volatility, after the update",
    }

    @classmethod
    def unused(cls, options: Mapping[str, OptionValue], given: Collection[str]) -> dict[str, float | str]:
        if "choice" in given:
            return {}
        return {"zeta": 1.0}

    @classmethod
    def review(
        cls, encoded: EncodedTrials, options: Mapping[str, OptionValue], user_options: Collection[str]
    ) -> None:
        check_positive_options(options, "var2_0", "var3_0")

    @staticmethod
    def start(state: Record, params: Record) -> None:
        state.mu2 = params.mu2_0
        state.var2 = params.var2_0
        state.mu3 = params.mu3_0
        state.var3 = params.var3_0

    @staticmethod
    def choose(state: Record, params: Record, trial: Record, logits: Record) -> None:
        logits[1] = params.zeta * clip_hgf_logit(state.mu2)

    @staticmethod
    def learn(state: Record, params: Record, trial: Record, signals: Record) -> None:
        signals.prediction = compute_logistic(clip_hgf_logit(state.mu2))
        signals.var1 = signals.prediction * (1 - signals.prediction)
        signals.delta1 = trial.outcome - signals.prediction

        step_variance = np.exp(params.kappa * state.mu3 + params.omega2)
        predicted_var2 = state.var2 + step_variance
        signals.var2 = 1 / (1 / predicted_var2 + signals.var1)
        signals.epsilon2 = signals.var2 * signals.delta1
        signals.mu2 = state.mu2 + signals.epsilon2

        squared_change = signals.var2 + signals.epsilon2 * signals.epsilon2
        signals.delta2 = squared_change / predicted_var2 - 1
        weight = step_variance / predicted_var2
        predicted_var3 = state.var3 + np.exp(params.omega3)
        volatility_error = params.kappa * weight * signals.delta2 / 2
        if params.variant_ehgf:
            # The mean moves first, and the precision is evaluated at the new mean.
            signals.mu3 = state.mu3 + predicted_var3 * volatility_error
            new_step_variance = np.exp(params.kappa * signals.mu3 + params.omega2)
            curvature = compute_hgf_curvature(state.var2, new_step_variance, squared_change)
            precision3 = 1 / predicted_var3 + params.kappa**2 * np.maximum(curvature, 0.0)
        else:
            curvature = compute_hgf_curvature(state.var2, step_variance, squared_change)
            precision3 = 1 / predicted_var3 + params.kappa**2 * curvature
            signals.mu3 = state.mu3 + volatility_error / precision3
        signals.var3 = 1 / precision3
        signals.epsilon3 = signals.var3 * signals.delta2 / predicted_var2

        state.mu2 = signals.mu2
        state.var2 = signals.var2
        state.mu3 = signals.mu3
        state.var3 = signals.var3
        if not precision3 > 0:
            state.invalid_ = True
            state.mu2 = np.nan


def clip_hgf_logit(logit: float) -> float:
    """Limit `logit` to ``MAX_HGF_LOGIT`` in absolute value. NaN stays NaN."""
    if abs(logit) > MAX_HGF_LOGIT:
        return float(np.sign(logit) * MAX_HGF_LOGIT)
    return logit


def compute_hgf_curvature(previous_variance: float, step_variance: float, squared_change: float) -> float:
    """Compute the gain in the third level's precision, divided by the square of ``kappa``."""
    predicted_variance = previous_variance + step_variance
    weight = step_variance / predicted_variance
    volatility_error = squared_change / predicted_variance - 1
    return weight * (weight + (2 * weight - 1) * volatility_error) / 2


class VolatileKalman(Model):
    """A Kalman filter that learns the volatility of its outcomes (Piray and Daw, 2020)."""

    task = "volatile_outcomes"
    equations = (
        "K = (w + v) / (w + v + noise); step = √(w + v) (outcome − logistic(m)) for binary outcomes and "
        "K (outcome − m) for continuous ones; m += step; w′ = (1 − K) (w + v); "
        "v += lam (step² + w′ + w − 2 (1 − K) w − v), from v0; P(choice = 1) = logistic(beta m); "
        "an estimate is normal around the expected outcome"
    )
    learns_from_missed = True
    outcomes = ()
    responses = {"estimate": Gaussian("estimate")}
    inputs = {
        "choice": PREDICTED_OUTCOME,
        "estimate": Number(optional=True),
        "outcome": Number(ends_trial=True),
    }
    options = {"variant": ("binary", "continuous"), "mean0": 0.0}
    parameters = {
        "lam": Parameter(0, 1, Beta(1.5, 4), "Learning rate of the volatility"),
        "v0": Parameter(1e-6, 20, Gamma(1.5, 0.4), "Initial volatility"),
        "noise": Parameter(1e-6, 20, Gamma(1.5, 0.6), "Variance of the observation noise"),
        "beta": Parameter(0, 50, Gamma(2, 1), "Inverse temperature"),
        "estimate_sd": Parameter(1e-3, 20, Gamma(1.5, 0.3), "SD of the reported estimate"),
    }
    signals = {
        "prediction": "Mean before the outcome; a logit if outcomes are binary",
        "volatility": "Estimated volatility, before the update",
        "learning_rate": "Learning rate of the mean",
        "prediction_error": "Outcome minus its expected value",
        "volatility_error": "Prediction error of the volatility",
    }

    @classmethod
    def unused(cls, options: Mapping[str, OptionValue], given: Collection[str]) -> dict[str, float | str]:
        response_parameters = {"choice": "beta", "estimate": "estimate_sd"}
        return {name: 1.0 for response, name in response_parameters.items() if response not in given}

    @classmethod
    def review(
        cls, encoded: EncodedTrials, options: Mapping[str, OptionValue], user_options: Collection[str]
    ) -> None:
        outcomes = encoded.values["outcome"]
        is_continuous = ~np.isnan(outcomes) & ~np.isin(outcomes, (0, 1))
        if options["variant"] == "binary" and is_continuous.any():
            raise InputError(
                f"{encoded.format_location(is_continuous)}: '{encoded.source_columns['outcome']}' is "
                f'{outcomes[is_continuous][0]:g}; expected 0 or 1. Recode it, or set variant = "continuous".'
            )
        if options["variant"] == "continuous":
            remedy = "Standardise the outcomes, or set mean0 and the priors and bounds of the variances."
            check_default_scale(encoded, "outcome", (0, 20), "mean0", user_options, remedy)

    @staticmethod
    def start(state: Record, params: Record) -> None:
        state.mean = params.mean0
        state.variance = params.noise
        state.volatility = params.v0

    @staticmethod
    def choose(state: Record, params: Record, trial: Record, logits: Record) -> None:
        logits[1] = params.beta * state.mean

    @staticmethod
    def predict(state: Record, params: Record, trial: Record, responses: Record) -> None:
        responses.estimate.mean = compute_expected_outcome(state, params)
        responses.estimate.sd = params.estimate_sd

    @staticmethod
    def learn(state: Record, params: Record, trial: Record, signals: Record) -> None:
        predicted_variance = state.variance + state.volatility
        gain = predicted_variance / (predicted_variance + params.noise)
        signals.prediction = state.mean
        signals.volatility = state.volatility
        signals.learning_rate = gain
        if params.variant_binary:
            signals.learning_rate = np.sqrt(predicted_variance)
        signals.prediction_error = trial.outcome - compute_expected_outcome(state, params)

        step = signals.learning_rate * signals.prediction_error
        new_variance = (1 - gain) * predicted_variance
        covariance = (1 - gain) * state.variance
        squared_change = step * step + new_variance + state.variance - 2 * covariance
        signals.volatility_error = squared_change - state.volatility
        state.mean += step
        state.variance = new_variance
        state.volatility += params.lam * signals.volatility_error


def compute_expected_outcome(state: Record, params: Record) -> float:
    """Compute the outcome that `VolatileKalman` expects."""
    if params.variant_binary:
        return compute_logistic(state.mean)
    return float(state.mean)
