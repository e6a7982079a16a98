"""Finding, reading and writing meshes. mbfmri ships none, and downloads none."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self

import nibabel as nib
import numpy as np
from pydantic import model_validator

from mbfmri import limits
from mbfmri.errors import InputError, add_error_context, format_unknown_name
from mbfmri.settings import InputPath, Settings
from mbfmri.spaces.formats import HEMISPHERES, Hemisphere, read_file_version
from mbfmri.spaces.gifti import GIFTI_STRUCTURES, read_vertex_values, write_gifti, write_vertex_values
from mbfmri.spaces.mesh import Mesh
from mbfmri.spaces.nifti import translate_read_errors
from mbfmri.spaces.nilearn_data import find_nilearn_data

type Meshes = Mapping[Hemisphere, Mesh]

# TemplateFlow's name and density of each template, by its BIDS space and its vertices in one hemisphere.
_TEMPLATES = {
    ("fsaverage5", 10_242): ("fsaverage", "10k"),
    ("fsaverage6", 40_962): ("fsaverage", "41k"),
    ("fsaverage", 10_242): ("fsaverage", "10k"),
    ("fsaverage", 40_962): ("fsaverage", "41k"),
    ("fsaverage", 163_842): ("fsaverage", "164k"),
    ("fsLR", 32_492): ("fsLR", "32k"),
    ("fsLR", 59_292): ("fsLR", "59k"),
    ("fsLR", 163_842): ("fsLR", "164k"),
}
_DISTORTED_TYPES = ("Inflated", "VeryInflated", "Flat")


@dataclass(frozen=True)
class HemisphereFiles:
    """The files that make one hemisphere's `Mesh`.

    Attributes
    ----------
    surfaces : tuple of Path
        Meshes whose coordinates are averaged, such as the white and the pial surface.
    areas : tuple of Path
        Maps of vertex areas, or ``.surf.gii`` meshes, whose mean areas correct those of `surfaces`.
    """

    surfaces: tuple[Path, ...]
    areas: tuple[Path, ...] = ()


@dataclass(frozen=True)
class MeshFiles:
    """The files of both hemispheres' meshes, and where they were found."""

    left: HemisphereFiles
    right: HemisphereFiles
    origin: Literal["study", "participant", "template"] = "study"

    def load(self) -> Meshes:
        """Read both meshes. Calls share the result, and so its smoothing matrix, until a file changes."""
        paths = [*self.left.surfaces, *self.left.areas, *self.right.surfaces, *self.right.areas]
        return _load_meshes(self.left, self.right, tuple(map(read_file_version, paths)))


class MeshSettings(Settings):
    """``[data] mesh``: each hemisphere's midthickness surface, and optionally its mean vertex areas."""

    left: InputPath
    right: InputPath
    left_areas: InputPath | None = None
    right_areas: InputPath | None = None

    @model_validator(mode="after")
    def _check_areas(self) -> Self:
        if (self.left_areas is None) != (self.right_areas is None):
            raise ValueError("only one of left_areas and right_areas is given; expected both or neither.")
        return self

    def to_files(self) -> MeshFiles:
        """Convert to the form that spaces take."""
        left = HemisphereFiles((self.left,), (self.left_areas,) if self.left_areas else ())
        right = HemisphereFiles((self.right,), (self.right_areas,) if self.right_areas else ())
        return MeshFiles(left, right)


# In Python also the keys of `MeshSettings`, a template's name, or nilearn's PolyMesh.
type MeshLike = MeshFiles | MeshSettings | Mapping[Any, Any] | str | Any


def parse_mesh(mesh: MeshLike | None) -> MeshFiles | Meshes | None:
    """Convert the `mesh` argument of a function to files or to meshes in memory.

    Parameters
    ----------
    mesh
        The keys of ``[data] mesh``; a template: "fsaverage5", "fsaverage6", "fsaverage" or "fsLR" (32k);
        or nilearn's meshes, as a `PolyMesh` or a dictionary by hemisphere.

    Returns
    -------
    MeshFiles, dict of str to Mesh, or None
    """
    if mesh is None or isinstance(mesh, MeshFiles):
        return mesh
    if isinstance(mesh, MeshSettings):
        return mesh.to_files()
    if isinstance(mesh, str):
        return _require_template_mesh(mesh)
    parts = getattr(mesh, "parts", mesh)
    if not isinstance(parts, Mapping):
        raise InputError(f"mesh is {mesh!r}; expected a dictionary with the keys left and right.")
    with add_error_context("mesh"):
        if (
            parts
            and set(parts) <= set(HEMISPHERES)
            and all(hasattr(part, "faces") for part in parts.values())
        ):
            return {name: _convert_mesh(part) for name, part in parts.items()}
        return MeshSettings.parse(parts).to_files()


def _convert_mesh(mesh: Any) -> Mesh:
    if isinstance(mesh, Mesh):
        return mesh
    return _make_mesh(mesh.coordinates, mesh.faces)


# Templates


def _require_template_mesh(name: str) -> MeshFiles:
    vertex_counts = {"fsaverage5": 10_242, "fsaverage6": 40_962, "fsaverage": 163_842, "fsLR": 32_492}
    if name not in vertex_counts:
        raise InputError(f"mesh: {format_unknown_name('template', name, vertex_counts)}")
    files = find_template_mesh(name, vertex_counts[name])
    if files is None:
        raise InputError(format_missing_mesh(name, vertex_counts[name]))
    return files


def _identify_template(space_label: str | None, vertex_count: int) -> tuple[str, str] | None:
    """Return TemplateFlow's name and density. Without `space_label`, the vertex count must be unambiguous."""
    candidates = {
        template
        for (label, count), template in _TEMPLATES.items()
        if count == vertex_count and space_label in (None, label)
    }
    return candidates.pop() if len(candidates) == 1 else None


def _find_templateflow_files(template: str, density: str, hemisphere: Hemisphere) -> HemisphereFiles | None:
    home = Path(os.environ.get("TEMPLATEFLOW_HOME") or Path.home() / ".cache/templateflow")
    common_parts = {f"tpl-{template}", f"den-{density}", f"hemi-{hemisphere[0].upper()}"}
    paths = {}
    for path in sorted((home / f"tpl-{template}").glob("*.gii")):
        name_parts = set(path.name.split("_"))
        # TemplateFlow holds an empty file in place of each one that it has not downloaded.
        if common_parts <= name_parts and path.is_file() and path.stat().st_size:
            paths["_".join(sorted(name_parts - common_parts))] = path
    areas_path = paths.get("desc-vaavg_midthickness.shape.gii")
    for names in (["midthickness.surf.gii"], ["white.surf.gii", "pial.surf.gii"]):
        if set(names) <= set(paths):
            return HemisphereFiles(tuple(paths[name] for name in names), (areas_path,) if areas_path else ())
    return None


def _get_fsaverage5_files() -> MeshFiles:
    directory = find_nilearn_data("fsaverage5")
    left, right = (
        HemisphereFiles((directory / f"white_{name}.gii.gz", directory / f"pial_{name}.gii.gz"))
        for name in HEMISPHERES
    )
    return MeshFiles(left, right, "template")


def load_fsaverage5() -> Meshes:
    """Load the midthickness surfaces of fsaverage5: the mean of nilearn's white and pial surfaces."""
    return _get_fsaverage5_files().load()


def find_template_mesh(space_label: str | None, vertex_count: int) -> MeshFiles | None:
    """Find a template's midthickness surfaces on this machine.

    Parameters
    ----------
    space_label
        The BIDS ``space`` entity of the data, if it is known.
    vertex_count
        The size of one hemisphere.

    Returns
    -------
    MeshFiles or None
        nilearn's for fsaverage5; otherwise those in TemplateFlow's cache, with its mean vertex areas.
    """
    template = _identify_template(space_label, vertex_count)
    if template is None:
        return None
    if template == ("fsaverage", "10k"):
        return _get_fsaverage5_files()
    left, right = (_find_templateflow_files(*template, hemisphere) for hemisphere in HEMISPHERES)
    if left is None or right is None:
        return None
    return MeshFiles(left, right, "template")


def format_missing_mesh(space_label: str | None, vertex_count: int) -> str:
    """Format the message for data without a mesh. The parameters are those of `find_template_mesh`."""
    message = (
        f"no mesh was found for the surface data; expected the midthickness surfaces, of {vertex_count:,} "
        'vertices. Give them as [data] mesh = { left = "L.midthickness.surf.gii", right = '
        '"R.midthickness.surf.gii" } (in Python, as mesh)'
    )
    template = _identify_template(space_label, vertex_count)
    if template is None:
        return f"{message}."
    name, density = template
    surface = "midthickness" if name == "fsLR" else "{white,pial}"
    return (
        f"{message}, or download tpl-{name}_den-{density}_hemi-{{L,R}}_{surface}.surf.gii to TemplateFlow's "
        "cache (TEMPLATEFLOW_HOME)."
    )


# Reading and writing


def _make_mesh(coordinates: np.ndarray, faces: np.ndarray) -> Mesh:
    if coordinates.shape[1:] != (3,) or faces.shape[1:] != (3,) or not len(faces):
        raise InputError(
            f"the coordinates have the shape {coordinates.shape} and the faces {faces.shape}; expected three "
            "columns in both."
        )
    vertex_count = len(coordinates)
    if vertex_count > limits.MAX_MESH_VERTICES:
        raise InputError(f"{vertex_count:,} vertices exceed the limit of {limits.MAX_MESH_VERTICES:,}.")
    if not np.isfinite(coordinates).all() or faces.min() < 0 or faces.max() >= vertex_count:
        raise InputError(
            f"the mesh is corrupt; expected finite coordinates, and faces of the vertices 0 to "
            f"{vertex_count - 1:,}. Copy or create it again."
        )
    return Mesh(np.asarray(coordinates, float), np.asarray(faces, np.int32))


def _read_surface(path: Path) -> tuple[Mesh, dict[str, str]]:
    """Read a GIFTI mesh, and the metadata of its coordinates."""
    with translate_read_errors(path), add_error_context(path):
        image = nib.load(path)
        if not isinstance(image, nib.GiftiImage) or not all(
            image.get_arrays_from_intent(intent) for intent in ("pointset", "triangle")
        ):
            raise InputError("holds no mesh; expected a .surf.gii file with coordinates and triangles.")
        points = image.get_arrays_from_intent("pointset")[0]
        triangles = image.get_arrays_from_intent("triangle")[0]
        return _make_mesh(points.data, triangles.data), {**image.meta, **points.meta}


def _read_areas(path: Path) -> np.ndarray:
    if path.name.endswith(".surf.gii"):
        return _read_surface(path)[0].vertex_areas
    areas = read_vertex_values(path).astype(float)
    if not (np.isfinite(areas) & (areas > 0)).all():
        raise InputError(f"{path}: the smallest value is {areas.min():g}; expected positive areas in mm².")
    return areas


def _check_vertex_count(path: Path, vertex_count: int, first_path: Path, expected_count: int) -> None:
    if vertex_count != expected_count:
        raise InputError(
            f"{path}: has {vertex_count:,} vertices; expected {expected_count:,}, as in {first_path}. Use "
            "files of one surface space and density."
        )


def _read_hemisphere(files: HemisphereFiles) -> tuple[Mesh, dict[str, str]]:
    first_path = files.surfaces[0]
    first_mesh, metadata = _read_surface(first_path)
    if metadata.get("GeometricType") in _DISTORTED_TYPES:
        raise InputError(
            f"{first_path}: the GeometricType is {metadata['GeometricType']}, which distorts distances and "
            "areas; expected Anatomical. Give the midthickness surface."
        )
    coordinate_sums = first_mesh.coordinates.copy()
    for path in files.surfaces[1:]:
        mesh, _ = _read_surface(path)
        _check_vertex_count(path, mesh.vertex_count, first_path, first_mesh.vertex_count)
        coordinate_sums += mesh.coordinates
    area_sums = np.zeros(first_mesh.vertex_count)
    for path in files.areas:
        areas = _read_areas(path)
        _check_vertex_count(path, len(areas), first_path, first_mesh.vertex_count)
        area_sums += areas
    corrected_areas = area_sums / len(files.areas) if files.areas else None
    return Mesh(coordinate_sums / len(files.surfaces), first_mesh.faces, corrected_areas), metadata


@lru_cache(maxsize=4)
def _load_meshes(left: HemisphereFiles, right: HemisphereFiles, _versions: tuple[Any, ...]) -> Meshes:
    left_mesh, left_metadata = _read_hemisphere(left)
    right_mesh, right_metadata = _read_hemisphere(right)
    structures = [metadata.get("AnatomicalStructurePrimary") for metadata in (left_metadata, right_metadata)]
    if structures == [GIFTI_STRUCTURES["right"], GIFTI_STRUCTURES["left"]]:
        raise InputError(
            f"{left.surfaces[0]}: the left mesh is CortexRight and the right mesh CortexLeft; expected the "
            "reverse. Swap them."
        )
    return {"left": left_mesh, "right": right_mesh}


def write_mesh(mesh: Mesh, path: Path, hemisphere: Hemisphere) -> None:
    """Write the coordinates and faces of `mesh` to the ``.surf.gii`` file `path`."""
    metadata = {"AnatomicalStructurePrimary": GIFTI_STRUCTURES[hemisphere], "GeometricType": "Anatomical"}
    points = nib.gifti.GiftiDataArray(mesh.coordinates.astype(np.float32), "pointset", meta=metadata)
    triangles = nib.gifti.GiftiDataArray(mesh.faces.astype(np.int32), "triangle")
    write_gifti([points, triangles], path, {})


def get_saved_mesh_files(stem: Path) -> MeshFiles:
    """Get the files that `write_meshes` wrote under `stem`."""
    parts = []
    for letter in "LR":
        areas_path = Path(f"{stem}_hemi-{letter}_area.shape.gii")
        surface_path = Path(f"{stem}_hemi-{letter}_midthickness.surf.gii")
        parts.append(HemisphereFiles((surface_path,), (areas_path,) if areas_path.exists() else ()))
    return MeshFiles(parts[0], parts[1])


def write_meshes(meshes: Meshes, stem: Path) -> MeshFiles:
    """Write the meshes and any corrected areas to files whose paths start with `stem`, and return those."""
    for hemisphere, mesh in meshes.items():
        prefix = f"{stem}_hemi-{hemisphere[0].upper()}"
        write_mesh(mesh, Path(f"{prefix}_midthickness.surf.gii"), hemisphere)
        if mesh.corrected_areas is not None:
            write_vertex_values(mesh.corrected_areas, Path(f"{prefix}_area.shape.gii"), hemisphere)
    return get_saved_mesh_files(stem)
