"""Predicting how normal posteriors change with their common prior."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mbfmri.behavior.estimators.base import PopulationPrior

MIN_RELATIVE_VARIANCE = 1e-9  # of a posterior to its prior; the Laplace variance is 0 on a bound


@dataclass(frozen=True)
class NormalPosteriors:
    """The participants' posteriors under `prior`, with the normal likelihoods that they imply.

    Attributes
    ----------
    prior : PopulationPrior
    modes : ndarray, shape (n_participants, n_free_parameters)
    likelihood_precisions : ndarray, shape (n_participants, n_free_parameters, n_free_parameters)
        Positive semi-definite, for coordinates in units of ``prior.sd``.
    variance_scales : ndarray, shape (n_participants, n_free_parameters)
        They convert variances in those coordinates to logits, so that the prediction for `prior` is exact.
    """

    prior: PopulationPrior
    modes: np.ndarray
    likelihood_precisions: np.ndarray
    variance_scales: np.ndarray

    @classmethod
    def from_laplace(cls, prior: PopulationPrior, modes: np.ndarray, covariances: np.ndarray) -> Self:
        """Divide Laplace approximations by their prior.

        Parameters
        ----------
        prior : PopulationPrior
        modes : ndarray, shape (n_participants, n_free_parameters)
        covariances : ndarray, shape (n_participants, n_free_parameters, n_free_parameters)

        Returns
        -------
        NormalPosteriors
        """
        # Near a ridge the Laplace variance diverges, but on average a posterior is no wider than its prior.
        variances = np.minimum(covariances.diagonal(axis1=1, axis2=2), prior.sd**2)
        eigenvalues, eigenvectors = np.linalg.eigh(covariances / np.outer(prior.sd, prior.sd))
        eigenvalues = np.clip(eigenvalues, MIN_RELATIVE_VARIANCE, 1)[:, None, :]
        likelihood_precisions = (eigenvectors * (1 / eigenvalues - 1)) @ eigenvectors.mT
        relative_variances = (eigenvectors**2 * eigenvalues).sum(axis=2)
        return cls(prior, modes, likelihood_precisions, variances / relative_variances)

    def predict_moments(self, new_prior: PopulationPrior) -> tuple[np.ndarray, np.ndarray]:
        """Predict the modes and the variances under `new_prior`, each with the shape of `modes`."""
        unit = self.prior.sd
        prior_precision = (unit / new_prior.sd) ** 2
        covariances = np.linalg.inv(self.likelihood_precisions + np.diag(prior_precision))
        # At a mode, the slope of the log-likelihood cancels that of the log prior.
        likelihood_slopes = (self.modes - self.prior.mean) / unit
        prior_slopes = prior_precision * (new_prior.mean - self.modes) / unit
        modes = self.modes + unit * np.matvec(covariances, likelihood_slopes + prior_slopes)
        variances = self.variance_scales * covariances.diagonal(axis1=1, axis2=2)
        return modes, variances
