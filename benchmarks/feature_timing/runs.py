"""The features that read BIDS runs: designs, first levels, time courses, decoding, the audit and exports."""

from feature_timing.inputs import BOLD_SIZES, SURFACE_SIZES
from feature_timing.timing import Setup, make_stage_feature

_EFFECT_MAPS = "sub-*/*_stat-effect_statmap.*"
_ATLAS_STEM = "derivatives/simulation/desc-simulated_dseg"

_DATA_SECTION = '[data]\nbids = "$inputs/volumes$size"\n'
_BEHAVIOR_SECTION = """
[behavior]
model = "q_learning"
rows = "trial_type == 'choice'"
starts = 5
"""
_EVENT_SECTIONS = """
[[design.events]]
name = "choice"
rows = "trial_type == 'choice'"
modulators = ["q_chosen"]
[[design.events]]
name = "outcome"
rows = "trial_type == 'outcome'"
modulators = ["rpe"]
"""
_REGION_SECTION = """
[regions]
striatum = { spheres = [[12, 8, -8], [-12, 8, -8]], radius = 10 }
vmpfc = { spheres = [[6, 42, -12]], radius = 14 }
"""
_SMOOTHING_SECTION = "[first_level]\nsmoothing_fwhm = 6\n"
_IMPORT_SECTIONS = """
[behavior]
table = "$inputs/signals$size.tsv"
[[design.events]]
name = "outcome"
rows = "trial_type == 'outcome'"
modulators = ["surprise"]
"""
_BIN_SECTION = """
[[design.events]]
name = "outcome"
rows = "trial_type == 'outcome'"
modulators = [{ name = "rpe", bins = 3 }]
"""
_SEVERAL_GLM_SECTIONS = """
[glm.derivative.design]
hrf = "spm + derivative"
[[glm.split.design.events]]
name = "outcome"
rows = "trial_type == 'outcome'"
modulators = ["reward", "q_chosen"]
"""
# Each of these events occurs in only one of the two runs.
_ACROSS_RUN_SECTIONS = """
[[design.events]]
name = "early"
rows = "trial_type == 'outcome' and trial <= 60"
modulators = ["rpe"]
[[design.events]]
name = "late"
rows = "trial_type == 'outcome' and trial > 60"
modulators = ["rpe"]
[first_level]
smoothing_fwhm = 6
contrasts = { change = "late_x_rpe - early_x_rpe" }
"""
_PPI_SECTION = '[glm.coupling.ppi]\nseed = "striatum"\n'
_TIME_COURSE_SECTION = '[[time_course]]\nname = "x"\nevent = "outcome"\nregions = ["striatum", "vmpfc"]\n'
_DECODING_SECTION = '[[decoding]]\nname = "x"\nevent = "choice"\nsignal = "q_chosen"\n'
_RSA_SECTION = '[[rsa]]\nname = "x"\nevent = "choice"\n'
_REGIONS_KEY = 'regions = ["striatum", "vmpfc"]\n'
_SEARCHLIGHT_KEY = "searchlight_radius = 6\n"
_AUDIT_SECTION = "[audit]\ngrid = 3\ndraws = 3\n"

_DATA = Setup(_DATA_SECTION, BOLD_SIZES)
_FITTED = _DATA.extend(_BEHAVIOR_SECTION + _REGION_SECTION, "fit")
DESIGNED = _FITTED.extend(_EVENT_SECTIONS, "design")
FIRST_LEVEL = DESIGNED.extend(_SMOOTHING_SECTION, "first-level")
_SINGLE_TRIALS = Setup(
    DESIGNED.sections + _DECODING_SECTION + _REGIONS_KEY, BOLD_SIZES, ("single-trial",), DESIGNED
)


def generate_features():
    """Yield each `Feature`, in the order of the table."""
    yield from _generate_design_features()
    yield from _generate_first_level_features()
    yield from _generate_multivariate_features()
    yield make_stage_feature(
        "time course", "time-course", DESIGNED, _TIME_COURSE_SECTION, "roi/time_courses.tsv"
    )
    yield make_stage_feature("audit, with its report", "audit", DESIGNED, _AUDIT_SECTION, "audit/answers.tsv")
    yield make_stage_feature("export: SPM, FSL, AFNI, BIDS", "export", DESIGNED, "", "export/*/**/sub-*")


def _generate_design_features():
    designs = "sub-*/func/*_design.tsv"
    yield make_stage_feature("design", "design", _FITTED, _EVENT_SECTIONS, designs)
    yield make_stage_feature("design: bins", "design", _FITTED, _BIN_SECTION, designs)
    yield make_stage_feature("design: imported signals", "design", _DATA, _IMPORT_SECTIONS, designs)


def _generate_first_level_features():
    for noise in ("arma", "ar1", "ols", "spm"):
        section = f'{_SMOOTHING_SECTION}noise = "{noise}"'
        yield make_stage_feature(f"first level: {noise}", "first-level", DESIGNED, section, _EFFECT_MAPS)

    # The setup caches the series while it fits another noise model.
    sections = DESIGNED.sections.replace("[data]", '[data]\nseries_cache = "series"') + _SMOOTHING_SECTION
    cached = Setup(f'{sections}noise = "ols"', BOLD_SIZES, ("first-level",), DESIGNED)
    setup = Setup(sections, BOLD_SIZES, ("design",), cached)
    yield make_stage_feature("first level: cached series", "first-level", setup, "", _EFFECT_MAPS)

    # These build their own designs too.
    variants = {
        "three GLMs": (DESIGNED, _SMOOTHING_SECTION + _SEVERAL_GLM_SECTIONS, "sub-*/*_glm-split_*"),
        "contrast across runs": (_FITTED, _ACROSS_RUN_SECTIONS, "sub-*/*_contrast-change_*"),
        "PPI": (FIRST_LEVEL, _PPI_SECTION, "sub-*/*_glm-coupling_*"),
    }
    for name, (setup, sections, outputs) in variants.items():
        yield make_stage_feature(f"first level: {name}", "first-level", setup, sections, outputs)

    parcellation = f'[first_level]\nparcellation = "$inputs/volumes$size/{_ATLAS_STEM}.nii.gz"'
    yield make_stage_feature("first level: parcels", "first-level", DESIGNED, parcellation, _EFFECT_MAPS)
    for name in ("GIFTI", "CIFTI"):
        data_section = f'[data]\nbids = "$inputs/{name.lower()}$size"\n'
        setup = Setup(data_section + _BEHAVIOR_SECTION + _EVENT_SECTIONS, SURFACE_SIZES, ("design",))
        yield make_stage_feature(
            f"first level: {name}", "first-level", setup, _SMOOTHING_SECTION, _EFFECT_MAPS
        )


def _generate_multivariate_features():
    decoding = _DECODING_SECTION + _REGIONS_KEY
    yield make_stage_feature("single-trial betas", "single-trial", DESIGNED, decoding, ".mbfmri/**/sub-*.npy")

    # The study of `_SINGLE_TRIALS` is replaced, and its betas are kept.
    setup = Setup(DESIGNED.sections, BOLD_SIZES, parent=_SINGLE_TRIALS)
    tests = "multivariate/tests.tsv"
    maps = "multivariate/sub-*/*_statmap.nii.gz"
    variants = {
        "decoding: regions": (decoding, tests),
        "decoding: searchlight": (_DECODING_SECTION + _SEARCHLIGHT_KEY, maps),
        "RSA: signals": (f'{_RSA_SECTION}signals = ["q_chosen"]\n{_REGIONS_KEY}', tests),
        "RSA: crossnobis": (f'{_RSA_SECTION}conditions = "reward"\n{_REGIONS_KEY}', tests),
        "RSA: searchlight": (f'{_RSA_SECTION}signals = ["q_chosen"]\n{_SEARCHLIGHT_KEY}', maps),
    }
    for name, (section, outputs) in variants.items():
        yield make_stage_feature(name, "multivariate", setup, section, outputs)
