"""Checking that regions and atlases are in the coordinate space of the images that they are applied to."""

import re
from collections.abc import Mapping
from pathlib import Path

from mbfmri.errors import ErrorCollector, InputError
from mbfmri.spaces.atlas import AtlasSettings
from mbfmri.spaces.regions import RegionLike, RegionSettings, parse_region

_MNI = "MNI"
# The labels of spaces whose millimetres are those of the adult MNI brain, to within a few mm.
_MNI_LABEL = re.compile(r"MNI(?!Infant|Pediatric).*|ICBM452.*|IXI549Space|fsLR|fsaverage.*")
# The BIDS and TemplateFlow labels of other spaces. Nothing is known about a label that matches neither.
_OTHER_LABEL = re.compile(
    r"T1w|T2w|anat|individual|native|orig|scanner|fsnative|boldref|sbref|func|run|session|ACPC"
    r"|Talairach|TLRC|MNIInfant.*|MNIPediatric.*|UNCInfant.*|dhcp.*|NKI|OASIS30.*|Fischer344|WHS|NMT.*",
    re.IGNORECASE,
)
_SPACE_ENTITY = re.compile(r"(?:^|_)(?:space|tpl)-([A-Za-z0-9+]+)")


def _classify_space(label: str | None) -> str | None:
    """Return `_MNI` for any MNI space, the `label` of a known other space, and otherwise None."""
    if label and _MNI_LABEL.fullmatch(label):
        return _MNI
    if label and _OTHER_LABEL.fullmatch(label):
        return label
    return None


def _check_file_space(path: Path, space_label: str | None) -> None:
    """Reject a mask or atlas whose name says MNI if the images' `space_label` does not, or the reverse."""
    entity = _SPACE_ENTITY.search(path.name)
    if entity is None:
        return
    spaces = {_classify_space(entity[1]), _classify_space(space_label)}
    if len(spaces) > 1 and _MNI in spaces and None not in spaces:
        raise InputError(
            f"{path.name} is in the space {entity[1]}; expected {space_label}, that of the images. "
            "Transform it, or set [data] space."
        )


def check_region_space(region: RegionLike, space_label: str | None) -> None:
    """Raise InputError if `region` is known to be in another space than images with `space_label`."""
    region = parse_region(region)
    if not isinstance(region, RegionSettings):
        if isinstance(region, str | Path):
            _check_file_space(Path(region), space_label)
        return
    if path := region.mask or region.atlas:
        _check_file_space(path, space_label)
    image_space = _classify_space(space_label)
    if not region.spheres or image_space is None or image_space == _classify_space(region.space):
        return
    raise InputError(
        f"the spheres have {region.space} coordinates, but the images are in the space {space_label}; "
        "expected the same space. Use images in the spheres' space, or if the coordinates are those of these "
        f'images, add space = "{space_label}" to the region.'
    )


def check_region_spaces(regions: Mapping[str, RegionLike], space_label: str | None) -> None:
    """Apply `check_region_space` to each of `regions`, and name those that fail."""
    errors = ErrorCollector()
    for name, region in regions.items():
        with errors.collect_errors(f"region '{name}'"):
            check_region_space(region, space_label)
    errors.raise_if_errors()


def check_atlas_space(atlas: AtlasSettings | None, space_label: str | None) -> None:
    """Raise InputError if the `atlas` that labels peaks is known to be in another space than the maps."""
    if atlas is None:
        return
    if atlas.image:
        _check_file_space(atlas.image, space_label)
    elif _classify_space(space_label) not in (_MNI, None):
        raise InputError(
            f"the atlas {atlas.builtin or atlas.fetch} is in an MNI space; expected {space_label}, that of "
            "the maps. Remove atlas, or give an image in that space."
        )
