"""Fitting all of a participant's runs, each read once and held in memory only while it is fitted."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
lazy from scipy import special

from mbfmri.errors import add_error_context
from mbfmri.first_level.estimates import GLMDesign
from mbfmri.first_level.run import FittedRun, ScaledRun, fit_scaled_ols
from mbfmri.first_level.series_cache import NO_SERIES_CACHE, SeriesCache
from mbfmri.first_level.settings import FirstLevelSettings
from mbfmri.parallel import get_memory_limit, get_worker_count, parallel_map
from mbfmri.spaces.base import ReadBuffer, Space, TimeSeries
from mbfmri.spaces.formats import ImageLike, get_image_name
from mbfmri.stats.glm import OLSFit
from mbfmri.stats.noise import estimate_spm_noise

_SPM_POOLING_P = 0.001  # SPM's defaults.stats.fmri.ufp
_CHUNK_FEATURES = 10_000  # bounds the float64 copy of the residuals
# A key that is not listed separates the reads. The mask is compared apart, as it need not be a setting.
_KEYS_AFTER_READING = {
    "noise",
    "signal_scaling",
    "mask_threshold",
    "combine_runs",
    "sessions",
    "contrasts",
    "mask",
}

# Takes a run's index, its fit, and the result of `FirstLevelFitter.on_data_loaded` (or None).
type RunCallback[Result] = Callable[[int, FittedRun, Any], Result]


@dataclass(frozen=True)
class FirstLevelFitter:
    """Reads and fits one participant's runs. The Python API, the pipeline and the audit all use it.

    Attributes
    ----------
    bolds
        The runs.
    designs
        For each run, the design whose residuals give its noise model.
    space
        The features to analyse, from `read_analysis_space`.
    settings
        Gives the smoothing, the signal scaling and the noise model.
    series_cache
        Keeps the runs as they were read.
    on_data_loaded
        Is called with each run's index and time series, before the fit overwrites them.
    """

    bolds: Sequence[ImageLike]
    designs: Sequence[GLMDesign]
    space: Space
    settings: FirstLevelSettings
    series_cache: SeriesCache = NO_SERIES_CACHE
    on_data_loaded: Callable[[int, TimeSeries], Any] | None = None

    def fit[Result](self, on_run_fitted: RunCallback[Result], label: str | None = None) -> list[Result]:
        """Fit every run on the active workers.

        Parameters
        ----------
        on_run_fitted
            Is called with each run's index, its `FittedRun` and the result of `on_data_loaded`. It must not
            keep the `FittedRun`, whose memory a later run is read into.
        label
            The title of a progress bar.

        Returns
        -------
        list
            The results of `on_run_fitted`, in the order of the runs.
        """
        return fit_jointly([self], [on_run_fitted], label)[0]

    @property
    def needs_global_means(self) -> bool:
        """Whether the signal scaling uses each volume's global signal."""
        return self.settings.signal_scaling == "grand_mean"

    def fit_ols(self, run_index: int, series: TimeSeries) -> tuple[ScaledRun, Any]:
        """Fit a run by ordinary least squares, in place. Also return the result of `on_data_loaded`."""
        with add_error_context(get_image_name(self.bolds[run_index])):
            extracted = None
            if self.on_data_loaded is not None:
                extracted = self.on_data_loaded(run_index, series)
            return fit_scaled_ols(series, self.designs[run_index], self.settings), extracted


def encode_read_settings(settings: FirstLevelSettings) -> str:
    """Encode the `settings` that must be equal for GLMs of the same runs and masks to share a read."""
    return settings.model_dump_json(exclude=_KEYS_AFTER_READING)


def fit_jointly[Result](
    fitters: Sequence[FirstLevelFitter], callbacks: Sequence[RunCallback[Result]], label: str | None = None
) -> list[list[Result]]:
    """Fit several GLMs on one read and one smoothing of each run.

    Each GLM has its own signal scaling and noise model, so its results are those of fitting it alone.

    Parameters
    ----------
    fitters
        One for each GLM, all with the same runs, space and smoothing.
    callbacks
        The ``on_run_fitted`` of `FirstLevelFitter.fit`, for each GLM.
    label
        The title of a progress bar.

    Returns
    -------
    list of list
        For each GLM, the results of its callback in the order of the runs.
    """
    run_indices = range(len(fitters[0].bolds))
    with ExitStack() as stack:
        fits: list[_SinglePassFit[Result] | _TwoPassFit[Result]] = []
        for fitter, callback in zip(fitters, callbacks, strict=True):
            if fitter.settings.noise == "spm":
                directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="mbfmri-"))
                fits.append(_TwoPassFit(fitter, callback, Path(directory)))
            else:
                fits.append(_SinglePassFit(fitter, callback))

        free_buffers: list[tuple[ReadBuffer, ReadBuffer]] = []
        if any(isinstance(fit, _TwoPassFit) for fit in fits):  # these sum over runs, in order
            run_results = [_read_and_fit_run(fits, free_buffers, 1, index) for index in run_indices]
        else:
            fit_run = partial(_read_and_fit_run, fits, free_buffers, get_worker_count())
            run_results = parallel_map(fit_run, run_indices, label)
        return [fit.finish(results) for fit, results in zip(fits, zip(*run_results))]


def _read_and_fit_run(
    fits: Sequence[_SinglePassFit[Any] | _TwoPassFit[Any]],
    free_buffers: list[tuple[ReadBuffer, ReadBuffer]],
    worker_count: int,
    run_index: int,
) -> list[Any]:
    """Read one run, and return the result of each fit's ``add_run``."""
    fitters = [fit.fitter for fit in fits]
    first_fitter = fitters[0]
    bold = first_fitter.bolds[run_index]
    needs_global_means = any(fitter.needs_global_means for fitter in fitters)
    try:
        read_buffer, copy_buffer = free_buffers.pop()  # atomic, unlike a test of the length followed by a pop
    except IndexError:
        read_buffer = ReadBuffer()
        copy_buffer = ReadBuffer()

    results = []
    with _guard_memory(fitters, run_index):
        with add_error_context(get_image_name(bold)):
            smoothing_fwhm = first_fitter.settings.smoothing_fwhm
            series = first_fitter.series_cache.read_series(
                first_fitter.space, bold, smoothing_fwhm, needs_global_means, read_buffer
            )
        for fit in fits:
            values = series.values
            if fit is not fits[-1]:  # a fit overwrites its data
                values = copy_buffer.get_array(series.values.shape)
                np.copyto(values, series.values)
            global_means = series.global_means if fit.fitter.needs_global_means else None
            results.append(fit.add_run(run_index, TimeSeries(values, global_means)))
    if run_index + worker_count < len(first_fitter.bolds):  # another run follows on this worker
        free_buffers.append((read_buffer, copy_buffer))
    return results


@contextmanager
def _guard_memory(fitters: Sequence[FirstLevelFitter], run_index: int) -> Iterator[None]:
    """Raise a MemoryError that states the memory needed, if a run cannot fit or an allocation fails."""
    fitter = fitters[0]
    design = fitter.designs[run_index]
    series_count = min(len(fitters), 2)  # the run as read, and the copy that all GLMs but the last use
    values_per_feature = series_count * design.volume_count + design.basis.rank
    required_bytes = np.dtype(np.float32).itemsize * fitter.space.n_features * values_per_feature
    message = (
        f"{get_image_name(fitter.bolds[run_index])}: out of memory. Fitting {fitter.space.n_features:,} "
        f"voxels by {design.volume_count:,} volumes needs at least {required_bytes / 1e9:.3g} GB for "
        f"each worker, and {get_worker_count()} may run at once. Request more memory, lower --jobs, or "
        "give a smaller [first_level] mask."
    )
    if required_bytes > get_memory_limit():
        raise MemoryError(message)
    try:
        yield
    except MemoryError:
        raise MemoryError(message) from None


@dataclass(frozen=True)
class _SinglePassFit[Result]:
    """The fit of a GLM whose noise model comes from each run alone."""

    fitter: FirstLevelFitter
    on_run_fitted: RunCallback[Result]

    def add_run(self, run_index: int, series: TimeSeries) -> Result:
        run, extracted = self.fitter.fit_ols(run_index, series)
        fitted_run = FittedRun(run, self.fitter.settings, self.fitter.space)
        return self.on_run_fitted(run_index, fitted_run, extracted)

    def finish(self, run_results: Sequence[Result]) -> list[Result]:
        return list(run_results)


class _TwoPassFit[Result]:
    """The fit under SPM's noise model, which selects voxels from all runs. They are kept in `directory`."""

    def __init__(self, fitter: FirstLevelFitter, on_run_fitted: RunCallback[Result], directory: Path) -> None:
        self.fitter = fitter
        self._on_run_fitted = on_run_fitted
        self._paths = [directory / f"{index}.npz" for index in range(len(fitter.bolds))]
        self._omnibus_test = _OmnibusTest(fitter.space.n_features)

    def add_run(self, run_index: int, series: TimeSeries) -> Any:
        run, extracted = self.fitter.fit_ols(run_index, series)
        self._omnibus_test.add_run(run)
        _save_scaled_run(run, self._paths[run_index])
        return extracted

    def finish(self, all_extracted: Sequence[Any]) -> list[Result]:
        pooled_features = self._omnibus_test.select_responsive_features()
        results = []
        for run_index, extracted in enumerate(all_extracted):
            with _guard_memory([self.fitter], run_index):
                results.append(self._fit_saved_run(run_index, pooled_features, extracted))
        return results

    def _fit_saved_run(self, run_index: int, pooled_features: np.ndarray, extracted: Any) -> Result:
        space = self.fitter.space
        design = self.fitter.designs[run_index]
        run = _load_scaled_run(self._paths[run_index], design)
        covariance = self._omnibus_test.compute_sample_covariance(run, pooled_features)
        noise = estimate_spm_noise(covariance, design.basis, space.n_features)
        return self._on_run_fitted(run_index, FittedRun(run, self.fitter.settings, space, noise), extracted)


class _OmnibusTest:
    """SPM's F test of all task and confound columns over all runs, which selects the voxels to pool."""

    def __init__(self, feature_count: int) -> None:
        self._explained_squares = np.zeros(feature_count, np.float32)
        self._residual_squares = np.zeros(feature_count, np.float32)
        self._numerator_df = 0
        self._denominator_df = 0

    def add_run(self, run: ScaledRun) -> None:
        basis = run.ols_fit.basis
        explained_squares = run.ols_fit.compute_explained_squares(start=basis.baseline_rank)
        self._explained_squares += explained_squares * run.scale_factors**2
        self._residual_squares += run.ols_fit.residual_squares * run.scale_factors**2
        self._numerator_df += basis.rank - basis.baseline_rank
        self._denominator_df += basis.df + basis.baseline_rank - 1  # here SPM does not count the cosines

    def select_responsive_features(self) -> np.ndarray:
        """Return the indices of the significant features or, if there are none, of all with data."""
        residual_variance = self._residual_squares / self._denominator_df
        f = self._explained_squares / self._numerator_df / residual_variance
        p = special.fdtrc(self._numerator_df, self._denominator_df, f)
        is_significant = p < _SPM_POOLING_P
        if is_significant.any():
            return np.flatnonzero(is_significant)
        return np.flatnonzero(np.isfinite(p))

    def compute_sample_covariance(self, run: ScaledRun, features: np.ndarray) -> np.ndarray:
        """Compute the mean outer product, (n_volumes, n_volumes), of standardised residuals of `features`."""
        weights = run.scale_factors * np.sqrt(self._denominator_df / self._residual_squares)
        volume_count = len(run.ols_fit.residuals)
        products = np.zeros((volume_count, volume_count))
        for chunk in np.array_split(features, len(features) // _CHUNK_FEATURES + 1):
            standardized = (run.ols_fit.residuals[:, chunk] * weights[chunk]).astype(float)
            products += standardized @ standardized.T
        return products / len(features)


def _save_scaled_run(run: ScaledRun, path: Path) -> None:
    np.savez(
        path,
        residuals=run.ols_fit.residuals,
        coefficients=run.ols_fit.coefficients,
        mean=run.ols_fit.mean,
        lagged_sums=run.ols_fit.lagged_sums,
        scale_factors=run.scale_factors,
    )


def _load_scaled_run(path: Path, design: GLMDesign) -> ScaledRun:
    with np.load(path) as saved:
        arrays = dict(saved)
    scale_factors = arrays.pop("scale_factors")
    return ScaledRun(OLSFit(design.basis, **arrays), scale_factors)
