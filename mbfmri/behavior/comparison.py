"""Comparing models by random-effects Bayesian model selection and by information criteria."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
lazy from scipy.special import betainc, digamma, expit, gammainc, gammaln, logsumexp, xlogy

from mbfmri.behavior.response_checks import check_same_table_responses
from mbfmri.errors import InputError, format_list

DECISIVE_EXCEEDANCE = 0.95
MAX_PARETO_K = 0.7  # above this, importance sampling is unreliable (Vehtari et al., 2017)
CONVERGENCE_TOLERANCE = 1e-3  # on the Dirichlet parameters, as in spm_BMS
QUADRATURE_NODE_COUNT = 40
QUADRATURE_HALF_WIDTH = 3.5  # the square root of a gamma variable has an SD of about 0.5

# pandas prints the first and last columns of a wide table, so selection by BIC is in the middle.
COMPARISON_DESCRIPTIONS = {
    "model": "Model",
    "protected_exceedance_laplace": (
        "The main result: the probability that this model is the most frequent, allowing for the chance "
        "that all are equally frequent, from the Laplace evidence; n/a if parameters were given or sampled"
    ),
    "pairwise_exceedance_laplace": (
        "The lowest such probability against any one other model. A model wins if both exceed 0.95"
    ),
    "expected_frequency_laplace": "Expected fraction of people who follow this model, by the same evidence",
    "mean_log_evidence": "Mean Laplace log evidence; higher is better",
    "n_best_laplace": "Participants for whom this model has the highest Laplace evidence",
    "expected_frequency": "Expected fraction of people who follow this model, with -BIC / 2 as evidence",
    "exceedance": "Probability that this model is the most frequent, with -BIC / 2 as evidence",
    "protected_exceedance": (
        "exceedance, allowing for the chance that all models are equally frequent. "
        "BIC can favour too small a model decisively"
    ),
    "pairwise_exceedance": "The lowest protected_exceedance against any one other model",
    "omnibus_risk": "Probability that all models are equally frequent, with -BIC / 2 as evidence",
    "n_best": "Participants for whom this model has the lowest BIC",
    "n_parameters": "Free parameters",
    "mean_loglik": "Mean log-likelihood",
    "mean_aic": "Mean AIC; lower is better",
    "mean_bic": "Mean BIC; lower is better",
    "delta_bic": "mean_bic minus the lowest one",
}
# The columns that follow these if any model was fitted by MCMC.
LOO_DESCRIPTIONS = {
    "elpd_loo": (
        "The main result of fits by MCMC: the log predictive density of each participant under the "
        "population of the others, summed; higher is better"
    ),
    "se_elpd_loo": "Its standard error over participants",
    "elpd_difference": "elpd_loo minus the highest one",
    "se_elpd_difference": "Its standard error, from the participants' paired differences",
    "n_high_pareto_k": "Participants whose term of elpd_loo is unreliable (Pareto k above 0.7)",
    "protected_exceedance_loo": "As protected_exceedance, with each participant's elpd_loo as the evidence",
}


@dataclass(frozen=True)
class ModelSelectionResult:
    """The result of random-effects model selection.

    Attributes
    ----------
    alpha : ndarray, shape (..., n_models)
        The parameters of the Dirichlet posterior over the models' frequencies.
    expected_frequency : ndarray, shape (..., n_models)
        The mean of that posterior.
    exceedance : ndarray, shape (..., n_models)
        The probability that each model is the most frequent.
    protected_exceedance : ndarray, shape (..., n_models)
        `exceedance`, allowing for `omnibus_risk`.
    omnibus_risk : ndarray, shape (...)
        The probability that all models are equally frequent.
    """

    alpha: np.ndarray
    expected_frequency: np.ndarray
    exceedance: np.ndarray
    protected_exceedance: np.ndarray
    omnibus_risk: np.ndarray


def compare_models(fits: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Compare models by random-effects selection and by information criteria.

    Parameters
    ----------
    fits : mapping of str to DataFrame
        Each model's table of parameters, by name.

    Returns
    -------
    DataFrame
        A row for each model. The main result is ``protected_exceedance_laplace``. The columns of
        selection without ``_laplace`` use BIC, whose penalty can favour too small a model decisively.
        For fits by MCMC, the main result is ``elpd_difference`` with its standard error.
    """
    tables = {name: table.set_index("participant_id") for name, table in fits.items()}
    check_same_table_responses(tables)
    _check_same_trials(tables)
    bic = _collect_measure(tables, "bic")
    log_evidence = _collect_measure(tables, "log_evidence")

    result = pd.DataFrame(index=pd.Index(tables, name="model"))
    for measure in ("loglik", "aic", "bic", "log_evidence"):
        result[f"mean_{measure}"] = _collect_measure(tables, measure).mean()
    result["n_parameters"] = _collect_measure(tables, "n_parameters").max().astype(int)
    result["delta_bic"] = result["mean_bic"] - result["mean_bic"].min()

    bic_evidence = -bic.to_numpy() / 2
    bic_selection = select_models(bic_evidence)
    result["n_best"] = _count_best_models(bic_evidence)
    result["expected_frequency"] = bic_selection.expected_frequency
    result["exceedance"] = bic_selection.exceedance
    result["protected_exceedance"] = bic_selection.protected_exceedance
    result["pairwise_exceedance"] = compute_pairwise_exceedance(bic_evidence)
    result["omnibus_risk"] = float(bic_selection.omnibus_risk)
    sampled_tables = {name: table for name, table in tables.items() if "elpd_loo" in table}
    if log_evidence.notna().all(axis=None) and not sampled_tables:
        laplace_evidence = log_evidence.to_numpy()
        laplace_selection = select_models(laplace_evidence)
        result["protected_exceedance_laplace"] = laplace_selection.protected_exceedance
        result["pairwise_exceedance_laplace"] = compute_pairwise_exceedance(laplace_evidence)
        result["expected_frequency_laplace"] = laplace_selection.expected_frequency
        result["n_best_laplace"] = _count_best_models(laplace_evidence)
    result = result.reindex(columns=list(COMPARISON_DESCRIPTIONS)[1:])
    if sampled_tables:
        result = result.join(_compare_predictions(sampled_tables))
    return result.reset_index()


def _compare_predictions(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Return the columns of `LOO_DESCRIPTIONS`, indexed by model."""
    elpd = _collect_measure(tables, "elpd_loo")
    differences = elpd.sub(elpd[elpd.sum().idxmax()], axis=0)
    root_count = np.sqrt(len(elpd))
    return pd.DataFrame(
        {
            "elpd_loo": elpd.sum(),
            "se_elpd_loo": root_count * elpd.std(),
            "elpd_difference": differences.sum(),
            "se_elpd_difference": root_count * differences.std(),
            "n_high_pareto_k": [np.sum(table.get("pareto_k", 0) > MAX_PARETO_K) for table in tables.values()],
            "protected_exceedance_loo": select_models(elpd.to_numpy()).protected_exceedance,
        }
    )


def _check_same_trials(tables: Mapping[str, pd.DataFrame]) -> None:
    """Raise InputError unless all tables, indexed by participant ID, score as many trials of the same IDs."""
    first_name, first_table = next(iter(tables.items()))
    participant_ids = first_table.index
    for name, table in tables.items():
        unshared_ids = participant_ids.symmetric_difference(table.index)
        if len(unshared_ids):
            raise InputError(
                f"{first_name} and {name} were not both fitted to {format_list(unshared_ids)}. "
                "Fit the same participants."
            )
        has_other_count = table.loc[participant_ids, "n_trials"] != first_table["n_trials"]
        if has_other_count.any():
            raise InputError(
                f"{first_name} and {name} score different trials of "
                f"{format_list(participant_ids[has_other_count])}, so their likelihoods cannot be compared. "
                "Declare the same `missed` trials for both."
            )


def _collect_measure(tables: Mapping[str, pd.DataFrame], measure: str) -> pd.DataFrame:
    """Return the column `measure` of every table, with shape (n_participants, n_models)."""
    participant_ids = next(iter(tables.values())).index
    columns = {name: table.loc[participant_ids, measure] for name, table in tables.items()}
    return pd.DataFrame(columns, dtype=float)


def _count_best_models(log_evidence: np.ndarray) -> np.ndarray:
    return np.bincount(log_evidence.argmax(axis=1), minlength=log_evidence.shape[1])


def select_models(log_evidence: np.ndarray) -> ModelSelectionResult:
    """Run random-effects selection (Stephan et al. 2009), with protected exceedance (Rigoux et al. 2014).

    Parameters
    ----------
    log_evidence : ndarray, shape (..., n_participants, n_models)
        Leading axes, such as voxels, are independent problems.

    Returns
    -------
    ModelSelectionResult
    """
    evidence = np.asarray(log_evidence, float)
    if evidence.ndim < 2 or not np.isfinite(evidence).all():
        raise InputError(
            f"log_evidence: found shape {evidence.shape} with {np.sum(~np.isfinite(evidence))} non-finite "
            "values; expected a finite value for each participant and model."
        )
    *problem_shape, participant_count, model_count = evidence.shape
    evidence = evidence - evidence.max(axis=-1, keepdims=True)
    evidence = evidence.reshape(-1, participant_count, model_count)

    alpha, responsibilities = _fit_dirichlet_posterior(evidence)
    omnibus_risk = _compute_omnibus_risk(evidence, alpha, responsibilities)[:, None]
    expected_frequency = alpha / alpha.sum(axis=-1, keepdims=True)
    exceedance = _compute_exceedance(alpha)
    protected_exceedance = (1 - omnibus_risk) * exceedance + omnibus_risk / model_count
    result_shape = (*problem_shape, model_count)
    return ModelSelectionResult(
        alpha=alpha.reshape(result_shape),
        expected_frequency=expected_frequency.reshape(result_shape),
        exceedance=exceedance.reshape(result_shape),
        protected_exceedance=protected_exceedance.reshape(result_shape),
        omnibus_risk=omnibus_risk.reshape(problem_shape),
    )


def compute_pairwise_exceedance(log_evidence: np.ndarray) -> np.ndarray:
    """Return each model's lowest protected exceedance against any one other model.

    Protection allows only for the chance that all models are equally frequent. One poor model rules that
    out, and leaves a tie between the two best unprotected. Comparing them as a pair protects it again.

    Parameters
    ----------
    log_evidence : ndarray, shape (n_participants, n_models)

    Returns
    -------
    ndarray, shape (n_models,)
        1 if there is no other model.
    """
    model_count = log_evidence.shape[1]
    lowest = np.ones(model_count)
    for pair in map(list, itertools.combinations(range(model_count), 2)):
        lowest[pair] = np.minimum(lowest[pair], select_models(log_evidence[:, pair]).protected_exceedance)
    return lowest


def _fit_dirichlet_posterior(evidence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Run variational Bayes on `evidence`, of shape (n_problems, n_participants, n_models).

    Returns the Dirichlet parameters, of shape (n_problems, n_models), and each participant's posterior
    probability of each model, in the shape of `evidence`. Each participant's highest evidence must be 0.
    """
    problem_count, _, model_count = evidence.shape
    likelihoods = np.exp(evidence)
    alpha = np.ones((problem_count, model_count))
    model_weights = np.empty_like(alpha)
    unconverged = np.arange(problem_count)
    while unconverged.size:
        previous_alpha = alpha[unconverged]
        weights = np.exp(digamma(previous_alpha))
        model_weights[unconverged] = weights
        # The sum of the responsibilities over participants, without forming them.
        active_likelihoods = likelihoods[unconverged]
        normalizers = np.matvec(active_likelihoods, weights)
        alpha[unconverged] = 1 + weights * np.vecmat(1 / normalizers, active_likelihoods)
        change = np.linalg.norm(alpha[unconverged] - previous_alpha, axis=-1)
        unconverged = unconverged[change > CONVERGENCE_TOLERANCE]
    normalizers = np.matvec(likelihoods, model_weights)
    return alpha, likelihoods * model_weights[:, None] / normalizers[..., None]


def _compute_omnibus_risk(
    evidence: np.ndarray, alpha: np.ndarray, responsibilities: np.ndarray
) -> np.ndarray:
    """Compute the probability of equal frequencies from two free energies, with shape (n_problems,)."""
    model_count = alpha.shape[-1]
    alpha_sum = alpha.sum(axis=-1, keepdims=True)
    expected_log_frequency = digamma(alpha) - digamma(alpha_sum)
    log_normalizer = gammaln(alpha).sum(axis=-1) - gammaln(alpha_sum[:, 0])
    dirichlet_entropy = log_normalizer - ((alpha - 1) * expected_log_frequency).sum(axis=-1)
    expected_log_joint = responsibilities * (evidence + expected_log_frequency[:, None])
    assignment_terms = expected_log_joint - xlogy(responsibilities, responsibilities)
    free_energy = gammaln(model_count) + dirichlet_entropy + assignment_terms.sum(axis=(1, 2))
    null_free_energy = (logsumexp(evidence, axis=-1) - np.log(model_count)).sum(axis=-1)
    return np.asarray(expit(null_free_energy - free_energy))


def _compute_exceedance(alpha: np.ndarray) -> np.ndarray:
    """Compute the probability that each component of Dirichlet(`alpha`) is the largest.

    It is an integral over independent gamma variables, taken over the square root of the largest.
    """
    if alpha.shape[1] == 2:
        return np.asarray(betainc(alpha[:, ::-1], alpha, 0.5))
    center = np.sqrt(alpha.max(axis=1, keepdims=True))
    low = np.maximum(center - QUADRATURE_HALF_WIDTH, 0)
    high = center + QUADRATURE_HALF_WIDTH
    integral = np.zeros_like(alpha)
    for node, weight in zip(*np.polynomial.legendre.leggauss(QUADRATURE_NODE_COUNT)):
        root = low + (high - low) * (node + 1) / 2
        cdf = np.maximum(gammainc(alpha, root**2), 1e-300)
        density = np.exp((2 * alpha - 1) * np.log(root) - root**2 - gammaln(alpha))
        integral += weight * density * cdf.prod(axis=1, keepdims=True) / cdf
    return np.asarray(integral / integral.sum(axis=1, keepdims=True))
