"""The features that read participants' maps: group analyses, regions, and what presents their results."""

import mbfmri
from feature_timing.inputs import TABLE_SIZES
from feature_timing.timing import Feature, Setup, make_stage_feature

_MAP_STEM = "$inputs/maps$size/{participant_id}"
_VOLUME_MAPS_KEY = f'maps = "{_MAP_STEM}_pre.nii.gz"\n'
_Z_MAPS = "group/*_stat-z_*statmap.*"
_BETAS = "roi/betas.tsv"

_PARTICIPANTS = Setup('[data]\nparticipants = "$inputs/participants$size.tsv"\n', TABLE_SIZES)
_GROUP_SECTION = """
[[group]]
name = "g"
formula = "0 + group"
permutations = 500
contrasts = { d = "group[a] - group[b]" }
"""
_VOLUME_GROUP_SECTION = _GROUP_SECTION + _VOLUME_MAPS_KEY
_FDR_GROUP_SECTION = _VOLUME_GROUP_SECTION + 'inference = "fdr"\n'
_REPEATED_MEASURES_SECTION = f"""
[[group]]
name = "g"
maps = "{_MAP_STEM}_{{time}}.nii.gz"
formula = "0 + time"
permutations = 500
contrasts = {{ d = "time[post] - time[pre]" }}
"""
_CONJUNCTION_SECTIONS = f"""
[[group]]
name = "g"
{_VOLUME_MAPS_KEY}
formula = "0 + group"
permutations = 500
contrasts = {{ a = "group[a]", b = "group[b]" }}
[[conjunction]]
name = "both"
of = ["g.a", "g.b"]
"""
_SPHERE_SECTION = "[regions]\nr = { spheres = [[12, 8, -8]], radius = 12 }\n"
_REGRESSION_SECTION = f'[[roi_regression]]\nname = "x"\nregion = "r"\nformula = "age"\n{_VOLUME_MAPS_KEY}'
_ATLAS_TEST_SECTIONS = """
[regions]
r = { atlas = "$inputs/atlas.nii.gz" }
[[test]]
name = "x"
table = "roi"
values = "estimate"
against = 0
by = "region"
"""

# Keys of [[group]].
_GROUP_VARIANTS = {
    "peak": 'statistic = "peak"',
    "cluster mass": 'statistic = "cluster_mass"',
    "TFCE": 'statistic = "tfce"',
    "random field": 'inference = "random_field"',
    "cluster simulation": 'inference = "cluster_simulation"\nsimulations = 500',
    "FDR": 'inference = "fdr"',
    "robust, FDR": 'robust = true\nvariance = "equal"\ninference = "fdr"',
    "mixed effects": (
        'mixed_effects = true\nvariance_maps = "$inputs/maps$size/variance/{participant_id}.nii.gz"'
    ),
}
# Keys of [data], and the ending of the maps' paths.
_GEOMETRIES = {
    "GIFTI": ('space = "fsaverage5"', "_hemi-L_statmap.func.gii"),
    "CIFTI": (
        'mesh = { left = "$inputs/left.surf.gii", right = "$inputs/right.surf.gii" }',
        "_statmap.dscalar.nii",
    ),
    "parcels": ("", ".tsv"),
}
_REGIONS = {
    "sphere": "{ spheres = [[12, 8, -8]], radius = 12 }",
    "mask": '{ mask = "$inputs/atlas.nii.gz" }',
    "atlas label": '{ atlas = "$inputs/atlas.nii.gz", labels = [2] }',
    "leave-one-out peak": '{ peak_of = "g.d", radius = 8 }',
}

_ANALYSED = _PARTICIPANTS.extend(
    f'space = "MNI152NLin2009cAsym"\n{_FDR_GROUP_SECTION}{_SPHERE_SECTION}{_REGRESSION_SECTION}',
    "group",
    "roi",
)


def generate_features():
    """Yield each `Feature`, in the order of the table."""
    yield from _generate_group_features()
    for name, region in _REGIONS.items():
        sections = f"[regions]\nr = {region}\n{_REGRESSION_SECTION}{_FDR_GROUP_SECTION}"
        yield make_stage_feature(f"ROI regression: {name}", "roi", _PARTICIPANTS, sections, _BETAS)
    sections = _ATLAS_TEST_SECTIONS + _FDR_GROUP_SECTION
    yield make_stage_feature("ROI test: 64 regions", "roi", _PARTICIPANTS, sections, "behavior/test-x.tsv")

    yield make_stage_feature("export: NeuroVault", "export", _ANALYSED, "", "export/**/*.nii.gz")
    yield make_stage_feature("report: group maps", "report", _ANALYSED, "", "figures/analysis-*.svg")
    yield Feature("load_results", _ANALYSED, function=_load_results)
    yield Feature("plot_panel", _ANALYSED, function=_save_panel, outputs="panel.pdf")


def _generate_group_features():
    studies = {name: _VOLUME_GROUP_SECTION + keys for name, keys in _GROUP_VARIANTS.items()}
    studies["repeated measures"] = _REPEATED_MEASURES_SECTION
    for name, (data_keys, ending) in _GEOMETRIES.items():
        studies[name] = f'{data_keys}{_GROUP_SECTION}maps = "{_MAP_STEM}{ending}"'
    for name, sections in studies.items():
        yield make_stage_feature(f"group: {name}", "group", _PARTICIPANTS, sections, _Z_MAPS)

    sections = f'{_VOLUME_GROUP_SECTION}small_volumes = ["r"]\n{_SPHERE_SECTION}'
    yield make_stage_feature("group: small volume", "group", _PARTICIPANTS, sections, "group/*_search-r_*")
    yield make_stage_feature(
        "group: conjunction", "group", _PARTICIPANTS, _CONJUNCTION_SECTIONS, "group/conjunction-*"
    )


def _load_results(workspace):
    """Return a z map, the regional estimates and their regression, which are read at their first use."""
    results = mbfmri.load_results(workspace.output_directory)
    return results.group["g"]["d"], results.roi_betas, results.roi_regressions["x"]


def _save_panel(workspace):
    figure = mbfmri.plot_panel(*_load_results(workspace), mni=True)
    figure.savefig(workspace.output_directory / "panel.pdf")
