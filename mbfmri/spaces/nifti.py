"""Reading volume images one volume at a time, and writing them."""

import errno
import io
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib

from mbfmri import limits
from mbfmri.errors import InputError, add_error_context
from mbfmri.files import require_file
from mbfmri.spaces.formats import ImageLike as ImageLike
from mbfmri.spaces.formats import get_image_name as get_image_name
from mbfmri.spaces.formats import read_file_version
from mbfmri.spaces.grid import XFORM_ALIGNED, VoxelGrid
from mbfmri.spaces.headers import get_world_transform, list_image_files, load_image

type NiftiImage = nib.Nifti1Image

_CORRUPTION_ERRORS: tuple[Any, ...] = (
    OSError,
    EOFError,
    ValueError,
    OverflowError,
    ParseError,
    ExpatError,
    zlib.error,
    isal_zlib.error,
    nib.filebasedimages.ImageFileError,
    nib.spatialimages.HeaderDataError,
    nib.wrapstruct.WrapStructError,
    KeyError,  # a datatype code that NIfTI does not define
)
_FLOATS_PER_CACHE_LINE = 16
# ISA-L's level 0 does compress. At levels 1 and 2 the bytes depend on the heap, and level 3 is much slower.
_GZIP_LEVEL = 0


@dataclass(frozen=True, eq=False)
class StoredVolume:
    """One volume in the data type of its file. The voxel values are ``raw * slope + intercept``.

    Attributes
    ----------
    raw : array of shape (x, y, z)
        In Fortran order and native byte order. It may be read-only.
    """

    raw: np.ndarray
    slope: float = 1.0
    intercept: float = 0.0

    @property
    def is_scaled(self) -> bool:
        """Whether the voxel values differ from `raw`."""
        return self.slope != 1 or self.intercept != 0


@contextmanager
def translate_read_errors(source: ImageLike) -> Iterator[None]:
    """Convert the libraries' errors for a corrupt file to an InputError that names `source`."""
    try:
        yield
    except InputError:
        raise
    except _CORRUPTION_ERRORS as error:
        name = get_image_name(source)
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:  # from a memory map
            raise MemoryError(f"{name}: out of memory while mapping the file.") from None
        raise InputError(
            f"{name}: the image is truncated or corrupt ({error}). Copy or create it again."
        ) from None


def _check_data_type(image: nib.spatialimages.SpatialImage) -> None:
    dtype = getattr(image.dataobj, "dtype", image.get_data_dtype())
    if dtype.kind not in "fiub":
        type_name = "".join(dtype.names or dtype.name)
        raise InputError(
            f"the data type is {type_name}; expected real numbers. Save the values to analyse "
            "(such as the magnitude) as float32."
        )


def _check_shape(image: nib.spatialimages.SpatialImage) -> None:
    shape = tuple(map(int, image.shape))
    if len(shape) < 2 or min(shape) < 1 or math.prod(shape[4:]) > 1:
        raise InputError(f"the shape is {shape}; expected a volume (x, y, z) or a series (x, y, z, time).")
    if math.prod(shape[:3]) > limits.MAX_VOLUME_VOXELS or math.prod(shape[3:]) > limits.MAX_RUN_VOLUMES:
        raise InputError(
            f"the shape {shape} exceeds the limit of {limits.MAX_VOLUME_VOXELS:,} voxels and "
            f"{limits.MAX_RUN_VOLUMES:,} volumes."
        )


def open_image(source: ImageLike) -> nib.spatialimages.SpatialImage:
    """Open an image and validate its header, without reading its voxels.

    Parameters
    ----------
    source
        A path or an image.

    Returns
    -------
    nibabel.spatialimages.SpatialImage
    """
    image = source
    if isinstance(source, Path | str):
        require_file(Path(source))
        with translate_read_errors(source):
            image = load_image(Path(source))
    with add_error_context(get_image_name(source)):
        if not isinstance(image, nib.spatialimages.SpatialImage):
            raise InputError(f"found a {type(image).__name__}; expected a volume image. Give a NIfTI file.")
        _check_data_type(image)
        _check_shape(image)
        get_world_transform(image)
    return image


def _read_geometry(source: ImageLike) -> tuple[VoxelGrid, int]:
    """Read the grid and the number of volumes of an image from its header."""
    if isinstance(source, Path | str):
        path = Path(source)
        return _read_file_geometry(path, tuple(map(read_file_version, list_image_files(path))))
    image = open_image(source)
    x, y, z = (*map(int, image.shape), 1)[:3]
    affine, xform_code = get_world_transform(image)
    return VoxelGrid((x, y, z), affine, xform_code), int(math.prod(image.shape[3:]))


@lru_cache(maxsize=16_384)
def _read_file_geometry(path: Path, _versions: tuple[tuple[int, ...], ...]) -> tuple[VoxelGrid, int]:
    """Cache `_read_geometry`, because the checks and steps of a command each need that of every map."""
    return _read_geometry(open_image(path))


def count_volumes(source: ImageLike) -> int:
    """Count the volumes of an image from its header. A 3-D image has one."""
    _, volume_count = _read_geometry(source)
    return volume_count


def read_repetition_time(source: ImageLike) -> float:
    """Read the repetition time, in seconds, from the header of a 4-D NIfTI image."""
    header = open_image(source).header
    repetition_time = float(header.get_zooms()[3])
    if header.get_xyzt_units()[1] == "msec":
        return repetition_time / 1000
    return repetition_time


def read_grid(source: ImageLike) -> VoxelGrid:
    """Read the grid of an image from its header."""
    grid, _ = _read_geometry(source)
    return grid


def read_common_grid(sources: Sequence[ImageLike]) -> VoxelGrid:
    """Read the grid that several images share.

    Parameters
    ----------
    sources
        Images of the same voxels, in any axis order.

    Returns
    -------
    VoxelGrid
        In the first image's axis order. Its xform code is that of an unnamed space if the images' differ.
    """
    grid = read_grid(sources[0])
    for source in sources[1:]:
        source_grid = read_grid(source)
        if source_grid.find_orientation(grid) is None:
            raise InputError(
                f"{get_image_name(source)} is on a different grid ({source_grid}) from "
                f"{get_image_name(sources[0])} ({grid}). Resample all images to one grid."
            )
        if source_grid.xform_code != grid.xform_code:
            grid = replace(grid, xform_code=XFORM_ALIGNED)
    return grid


def _read_orientation(source: ImageLike, grid: VoxelGrid) -> np.ndarray:
    """Read the argument of ``nibabel.apply_orientation`` that gives an image the axis order of `grid`."""
    source_grid = read_grid(source)
    orientation = source_grid.find_orientation(grid)
    if orientation is None:
        raise InputError(
            f"{get_image_name(source)}: on a different grid ({source_grid}); expected {grid}. "
            "Resample all images to one grid."
        )
    return orientation


def _is_streamable(image: nib.spatialimages.SpatialImage) -> bool:
    proxy = image.dataobj
    if type(proxy) is not nib.arrayproxy.ArrayProxy or not isinstance(proxy.file_like, str | Path):
        return False
    return str(proxy.file_like).lower().endswith((".nii", ".nii.gz"))


def _iterate_file_volumes(image: nib.spatialimages.SpatialImage) -> Iterator[StoredVolume]:
    """Stream a single-file NIfTI image, which nibabel would inflate whole and more slowly."""
    proxy = image.dataobj
    path = Path(proxy.file_like)
    shape = read_grid(image).shape
    volume_count = count_volumes(image)
    volume_bytes = math.prod(shape) * proxy.dtype.itemsize
    with path.open("rb") as raw_file:
        file: Any = raw_file
        if path.suffix.lower() == ".gz":
            file = igzip.GzipFile(fileobj=raw_file)
        # nibabel takes a vox_offset of 0 literally in an image that the caller loaded.
        file.read(proxy.offset or getattr(image.header, "single_vox_offset", 0))
        for index in range(volume_count):
            content = file.read(volume_bytes)  # gzip's readinto would only add a copy
            if len(content) != volume_bytes:
                raise EOFError(f"it ends in volume {index + 1} of {volume_count}")
            volume = np.frombuffer(content, proxy.dtype).reshape(shape, order="F")
            volume = volume.astype(volume.dtype.newbyteorder("="), copy=False)
            yield StoredVolume(volume, float(proxy.slope), float(proxy.inter))
        while file.read(io.DEFAULT_BUFFER_SIZE):  # gzip verifies its checksum only at the end
            pass


def _iterate_array_volumes(image: nib.spatialimages.SpatialImage) -> Iterator[StoredVolume]:
    """Copy the volumes of an image in memory to float32."""
    values = np.asanyarray(image.dataobj).reshape(*read_grid(image).shape, -1)
    # If time varies fastest in memory, copying several volumes at once uses whole cache lines.
    batch_size = 1 if values.flags.f_contiguous else _FLOATS_PER_CACHE_LINE
    for start in range(0, values.shape[3], batch_size):
        source_batch = values[..., start : start + batch_size].T
        batch = np.empty(source_batch.shape, np.float32)
        for y in range(batch.shape[2]):
            batch[:, :, y] = source_batch[:, :, y]
        for volume in batch:
            yield StoredVolume(volume.T)


def iterate_volumes(source: ImageLike, grid: VoxelGrid) -> Iterator[StoredVolume]:
    """Read an image one volume at a time.

    Parameters
    ----------
    source
        A path or an image.
    grid
        A grid of the same voxels in any axis order, to flip and transpose each volume to.

    Yields
    ------
    StoredVolume
        A corrupt file may raise only after its last volume, so exhaust the iterator.
    """
    image = open_image(source)
    orientation = _read_orientation(image, grid)
    iterate = _iterate_file_volumes if _is_streamable(image) else _iterate_array_volumes
    with translate_read_errors(image):
        for volume in iterate(image):
            yield replace(volume, raw=np.asfortranarray(nib.apply_orientation(volume.raw, orientation)))


def read_volume(
    source: ImageLike, order: Literal["C", "F"] = "C", grid: VoxelGrid | None = None
) -> tuple[np.ndarray, VoxelGrid]:
    """Read an image that holds one volume.

    Parameters
    ----------
    source
        A path or an image.
    order
        The memory layout of the result. "F" is the file's, and so the faster.
    grid
        A grid of the same voxels in any axis order, to flip and transpose the volume to.

    Returns
    -------
    values : float32 array of shape (x, y, z)
    grid : VoxelGrid
        That of `values`.
    """
    image = open_image(source)
    volume_count = count_volumes(image)
    if volume_count != 1:
        raise InputError(
            f"{get_image_name(source)}: holds {volume_count} volumes; expected 1. "
            "Save the volume to use as a 3-D image."
        )
    grid = grid or read_grid(image)
    (volume,) = iterate_volumes(image, grid)
    values = volume.raw
    if volume.is_scaled:
        values = values * np.float64(volume.slope) + volume.intercept
    return np.array(values, np.float32, order=order), grid


@contextmanager
def _create_gzip_file(path: Path) -> Iterator[igzip.GzipFile]:
    """Open `path` for writing, with no name or time in the gzip header, so that output is reproducible."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as raw_file, igzip.GzipFile("", "wb", _GZIP_LEVEL, raw_file, mtime=0) as file:
        yield file


def write_image(image: nib.Nifti1Image, path: Path) -> None:
    """Write `image` to the ``.nii.gz`` file `path`. The same image always gives the same bytes."""
    with _create_gzip_file(path) as file:
        image.to_stream(file)


def write_volumes(
    volumes: Iterable[np.ndarray], path: Path, grid: VoxelGrid, volume_count: int, tr: float, description: str
) -> None:
    """Write an int16 series one volume at a time.

    Parameters
    ----------
    volumes
        `volume_count` arrays of shape ``grid.shape``.
    path
        The ``.nii.gz`` file to create.
    grid, volume_count
        The geometry and the length of the series.
    tr
        The repetition time, in seconds.
    description
        For the header's ``descrip`` field.
    """
    image = grid.make_image(np.broadcast_to(np.int16(0), (*grid.shape, volume_count)))
    image.update_header()
    image.header.set_zooms((*grid.voxel_size, tr))
    image.header.set_slope_inter(1, 0)
    image.header["descrip"] = description.encode()
    with _create_gzip_file(path) as file:
        image.header.write_to(file)
        for volume in volumes:
            file.write(volume.astype(np.int16, copy=False).tobytes("F"))
