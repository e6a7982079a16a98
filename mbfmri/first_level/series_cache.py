"""Masked and smoothed runs on disk, so that a further model neither inflates nor smooths them again.

An entry holds a header, the global means and the float32 values exactly as `Space.read_series` gave them,
and a CRC-32 of its name and of all of these. An entry that fails this checksum is rebuilt.
"""

import hashlib
import json
import logging
import math
import re
import shutil
import struct
import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from io import FileIO
from pathlib import Path
from typing import Any, Self

import numpy as np
from isal.isal_zlib import crc32

from mbfmri.cache_keys import encode_argument
from mbfmri.signatures import compute_input_signature, hash_code
from mbfmri.spaces.base import ReadBuffer, Space, TimeSeries
from mbfmri.spaces.formats import ImageLike
from mbfmri.spaces.headers import list_image_files

_HEADER = struct.Struct("<QQ")  # the numbers of volumes and of global means
_CHECKSUM = struct.Struct("<I")
_CHUNK_BYTES = 1 << 18  # a chunk is still in the CPU cache when its checksum is computed
_MEMO_DIRECTORY_NAME = "mbfmri-signatures"
_ENTRY_PATTERN = re.compile(r"[0-9a-f]{64}\.mbfmri-series(\.[0-9a-f]{32})?")  # with incomplete entries
_MEMO_PATTERN = re.compile(r"[0-9a-f]{64}")
# The cache leaves the lesser of these free, because the results may be on the same file system.
_RESERVED_BYTES = 10_000_000_000
_RESERVED_FRACTION = 0.05


@dataclass(frozen=True)
class SeriesCache:
    """A directory of runs as they are fitted. Several jobs and studies may share it.

    Attributes
    ----------
    directory
        It is created at the first read. None disables the cache.
    """

    directory: Path | None = None

    @classmethod
    def from_argument(cls, directory: Path | str | None) -> Self:
        """Create the cache that the argument `series_cache` of a function names."""
        return cls(None if directory is None else Path(directory).expanduser())

    def compute_cache_key(self) -> None:
        """Return a constant, since no result depends on the cache."""

    def read_series(
        self,
        space: Space,
        source: ImageLike,
        smoothing_fwhm: float,
        compute_global_means: bool,
        buffer: ReadBuffer,
    ) -> TimeSeries:
        """Return ``space.read_series`` of the other arguments. Images in memory are not cached."""
        if self.directory is None or not isinstance(source, Path | str):
            return space.read_series(source, smoothing_fwhm, compute_global_means, buffer)

        entry_path = _get_entry_path(self.directory, space, Path(source), smoothing_fwhm)
        series = _load_entry(entry_path, space.n_features, buffer)
        if series is not None and not compute_global_means:
            return TimeSeries(series.values)
        if series is not None and series.global_means is not None:
            return series

        series = space.read_series(source, smoothing_fwhm, compute_global_means, buffer)
        is_unchanged = _get_entry_path(self.directory, space, Path(source), smoothing_fwhm) == entry_path
        if is_unchanged:  # otherwise an input was rewritten during the read
            try:
                _save_entry(entry_path, series)
            except OSError as error:
                _log_write_failure(self.directory, error.strerror or str(error))
        return series

    def delete_entries(self) -> int:
        """Delete every entry, and no file that mbfmri did not write. Return the number of bytes freed."""
        if self.directory is None:
            return 0
        memo_directory = self.directory / _MEMO_DIRECTORY_NAME
        paths = [path for path in self.directory.glob("*") if _ENTRY_PATTERN.fullmatch(path.name)]
        paths += [path for path in memo_directory.glob("*") if _MEMO_PATTERN.fullmatch(path.name)]
        byte_count = 0
        for path in paths:
            with suppress(FileNotFoundError):  # another job has renamed or deleted it
                size = path.lstat().st_size
                path.unlink()
                byte_count += size
        with suppress(OSError):  # it is absent, or holds other files
            memo_directory.rmdir()
        return byte_count


NO_SERIES_CACHE = SeriesCache()


def compute_entry_size(volume_count: int, feature_count: int, global_mean_count: int = 0) -> int:
    """Compute the size in bytes of the entry of one run."""
    value_bytes = np.dtype(np.float32).itemsize * volume_count * feature_count
    mean_bytes = np.dtype(np.float64).itemsize * global_mean_count
    return _HEADER.size + mean_bytes + value_bytes + _CHECKSUM.size


def get_available_bytes(directory: Path) -> int:
    """Get the number of bytes that a cache in `directory`, which need not exist, may still take."""
    existing_directory = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    usage = shutil.disk_usage(existing_directory)
    reserved_bytes = min(_RESERVED_BYTES, math.ceil(_RESERVED_FRACTION * usage.total))
    return max(0, usage.free - reserved_bytes)


def _get_entry_path(directory: Path, space: Space, source: Path, smoothing_fwhm: float) -> Path:
    """Get the path that is named after the run's content, the space, the smoothing and mbfmri's code."""
    memo_directory = directory / _MEMO_DIRECTORY_NAME
    with suppress(OSError):  # saving the entry reports it
        memo_directory.mkdir(parents=True, exist_ok=True)

    def encode_path(path: Path) -> list[Any]:
        signatures = [compute_input_signature(part, memo_directory) for part in list_image_files(path)]
        return [path.name, signatures]

    arguments = encode_argument([source, space, float(smoothing_fwhm)], encode_path)
    key = hashlib.sha256(json.dumps([hash_code(), arguments]).encode()).hexdigest()
    return directory / f"{key}.mbfmri-series"


def _load_entry(path: Path, feature_count: int, buffer: ReadBuffer) -> TimeSeries | None:
    """Read an entry into `buffer`. Return None if it is missing, unreadable or damaged."""
    with suppress(OSError, struct.error), path.open("rb", buffering=0) as file:
        header = file.read(_HEADER.size)
        volume_count, mean_count = _HEADER.unpack(header)
        if path.stat().st_size != compute_entry_size(volume_count, feature_count, mean_count):
            return None
        global_means = np.empty(mean_count)
        values = buffer.get_array((volume_count, feature_count))
        checksum = crc32(path.name.encode() + header)
        checksum = _read_array(file, global_means, checksum)
        checksum = _read_array(file, values, checksum)
        if file.read() == _CHECKSUM.pack(checksum):
            return TimeSeries(values, global_means if mean_count else None)
    return None


def _read_array(file: FileIO, array: np.ndarray, checksum: int) -> int:
    """Fill the contiguous `array` from `file`, and return `checksum` updated with its bytes."""
    content = array.reshape(-1).view(np.uint8).data
    for start in range(0, len(content), _CHUNK_BYTES):
        chunk = content[start : start + _CHUNK_BYTES]
        file.readinto(chunk)
        checksum = crc32(chunk, checksum)
    return checksum


def _save_entry(path: Path, series: TimeSeries) -> None:
    """Write an entry under a temporary name and rename it, so that other jobs see only whole entries."""
    global_means = np.empty(0) if series.global_means is None else series.global_means.astype(np.float64)
    volume_count, feature_count = series.values.shape
    if compute_entry_size(volume_count, feature_count, len(global_means)) > get_available_bytes(path.parent):
        raise OSError("the disk is nearly full")
    header = _HEADER.pack(volume_count, len(global_means))
    checksum = crc32(path.name.encode())
    temporary_path = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary_path.open("xb") as file:
            for content in (header, global_means.data, series.values.data):
                file.write(content)
                checksum = crc32(content, checksum)
            file.write(_CHECKSUM.pack(checksum))
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@cache  # once, and not for every run
def _log_write_failure(directory: Path, cause: str) -> None:
    logging.getLogger("mbfmri").warning(
        f"note: series_cache {directory}: some runs were not cached ({cause}). The results are unaffected."
    )
