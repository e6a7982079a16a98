"""The series cache gives the numbers of a direct read, whatever happens to the inputs or to the cache."""

import errno
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from studies import AFFINE, CUE_SECTIONS, VOLUME_SHAPE, make_noise, read_results
from surface_studies import (
    MESH,
    VERTEX_COUNT,
    VOLUME_COUNT,
    get_brain_models,
    make_cifti,
    make_design,
    make_series,
    write_gifti,
    write_gifti_pair,
)

from mbfmri import fit_first_level
from mbfmri.first_level import series_cache
from mbfmri.spaces.surface import SurfaceSpace
from mbfmri.spaces.volume import VolumeSpace

CACHE_KEY = 'series_cache = "cache"'
SMOOTHED_SECTIONS = f"{CUE_SECTIONS}\n[first_level]\nsmoothing_fwhm = 6\n"


def write_volume(values, path):
    nib.Nifti1Image(values, AFFINE).to_filename(path)
    return path


def list_entries(directory):
    return sorted(directory.glob("*.mbfmri-series*"))


def fit_estimates(bold, **arguments):
    (run,) = fit_first_level(bold, make_design(), **arguments).runs
    return np.stack([*run.betas.values(), run.variance])


def forbid_reading(monkeypatch):
    for space_class in (VolumeSpace, SurfaceSpace):
        monkeypatch.setattr(space_class, "read_series", lambda *_: pytest.fail("an image was read"))


@pytest.fixture
def bold(tmp_path):
    values = make_noise(0, (*VOLUME_SHAPE, VOLUME_COUNT))
    values[0, 0, 0] = 0  # a constant voxel, which is read as NaN
    return write_volume(values, tmp_path / "bold.nii.gz")


@pytest.fixture
def cache_directory(tmp_path):
    series_cache._log_write_failure.cache_clear()
    return tmp_path / "cache"


@pytest.mark.parametrize("case", ["volume", "grand_mean", "parcels", "cifti", "gifti"])
def test_cached_series_gives_identical_estimates(case, bold, cache_directory, tmp_path, monkeypatch):
    settings = {"smoothing_fwhm": 6}
    if case == "grand_mean":
        settings |= {"signal_scaling": "grand_mean", "noise": "spm"}
    elif case == "parcels":
        labels = np.indices(VOLUME_SHAPE, np.int16)[0] + 1
        settings = {"parcellation": write_volume(labels, tmp_path / "atlas.nii.gz")}
    elif case == "cifti":
        bold = tmp_path / "bold.dtseries.nii"
        make_cifti(make_series(0, len(get_brain_models()))).to_filename(bold)
        settings["mesh"] = MESH
    elif case == "gifti":
        bold = write_gifti_pair(make_series(0, 2 * VERTEX_COUNT), tmp_path / "hemi-{}_bold.func.gii")
        settings["mesh"] = MESH
    expected = fit_estimates(bold, **settings)

    first_estimates = fit_estimates(bold, series_cache=cache_directory, **settings)
    forbid_reading(monkeypatch)
    cached_estimates = fit_estimates(bold, series_cache=cache_directory, **settings)

    np.testing.assert_array_equal(first_estimates, expected)
    np.testing.assert_array_equal(cached_estimates, expected)


@pytest.mark.parametrize("change", ["content", "smoothing", "mask", "signal_scaling"])
def test_changed_input_is_read_again(change, bold, cache_directory, tmp_path):
    mask = np.ones(VOLUME_SHAPE, np.uint8)
    mask[1] = 0
    arguments = {"smoothing_fwhm": 6, "mask": write_volume(mask, tmp_path / "mask.nii.gz")}
    fit_estimates(bold, series_cache=cache_directory, **arguments)
    if change == "content":
        write_volume(make_noise(1, (*VOLUME_SHAPE, VOLUME_COUNT)), bold)
    elif change == "mask":  # with as many voxels
        write_volume(np.roll(mask, 1, axis=0), arguments["mask"])
    else:
        arguments |= {"smoothing_fwhm": 4} if change == "smoothing" else {"signal_scaling": "grand_mean"}

    estimates = fit_estimates(bold, series_cache=cache_directory, **arguments)

    np.testing.assert_array_equal(estimates, fit_estimates(bold, **arguments))


def test_changed_right_hemisphere_is_read_again(cache_directory, tmp_path):
    left_path = write_gifti_pair(make_series(0, 2 * VERTEX_COUNT), tmp_path / "hemi-{}_bold.func.gii")
    fit_estimates(left_path, series_cache=cache_directory, mesh=MESH)
    write_gifti(make_series(1, VERTEX_COUNT), tmp_path / "hemi-R_bold.func.gii")

    estimates = fit_estimates(left_path, series_cache=cache_directory, mesh=MESH)

    np.testing.assert_array_equal(estimates, fit_estimates(left_path, mesh=MESH))


@pytest.mark.parametrize("damage", ["empty", "truncated", "extended", "header", "value", "other_entry"])
def test_damaged_entry_is_rebuilt(damage, bold, cache_directory, tmp_path):
    expected = fit_estimates(bold, series_cache=cache_directory)
    (entry_path,) = list_entries(cache_directory)
    content = entry_path.read_bytes()
    fit_estimates(bold, series_cache=tmp_path / "other", smoothing_fwhm=6)
    damaged_contents = {
        "empty": b"",
        "truncated": content[:-100],
        "extended": content + b"\0",
        "header": b"\xff" * 16 + content[16:],
        "value": content[:1000] + bytes([content[1000] ^ 1]) + content[1001:],
        "other_entry": list_entries(tmp_path / "other")[0].read_bytes(),
    }
    entry_path.write_bytes(damaged_contents[damage])

    np.testing.assert_array_equal(fit_estimates(bold, series_cache=cache_directory), expected)
    assert entry_path.read_bytes() == content


def test_failed_write_keeps_the_results_and_leaves_no_file(bold, cache_directory, monkeypatch, caplog):
    def fail_to_rename(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", fail_to_rename)
    monkeypatch.setattr(series_cache.logging, "getLogger", lambda _=None: series_cache.logging.root)

    np.testing.assert_array_equal(fit_estimates(bold, series_cache=cache_directory), fit_estimates(bold))
    assert list_entries(cache_directory) == []
    assert "No space left on device" in caplog.text


def test_cache_leaves_disk_space_for_the_results(bold, cache_directory, monkeypatch):
    usage = shutil.disk_usage(bold)._replace(total=10**9, free=5 * 10**7)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    np.testing.assert_array_equal(fit_estimates(bold, series_cache=cache_directory), fit_estimates(bold))
    assert list_entries(cache_directory) == []


def test_new_design_uses_the_cache_and_gives_identical_files(study, monkeypatch):
    new_sections = f'{SMOOTHED_SECTIONS}[design]\nhrf = "glover"\n'
    study.add_run().write_file(new_sections).run_command()
    expected = read_results(study.output_directory)
    shutil.rmtree(study.output_directory)
    study.write_file(SMOOTHED_SECTIONS, CACHE_KEY).run_command()

    forbid_reading(monkeypatch)
    study.write_file(new_sections, CACHE_KEY).run_command()
    assert read_results(study.output_directory) == expected

    provenance = (study.output_directory / "provenance.json").read_bytes()
    assert "superseded" not in study.write_file(new_sections).run_command()
    assert (study.output_directory / "provenance.json").read_bytes() == provenance


def test_check_states_the_size_and_clean_deletes_only_entries(study):
    cache_directory = study.directory / "cache"
    study.add_run().add_run("sub-02_task-x_run-1").write_file(SMOOTHED_SECTIONS, CACHE_KEY)
    printed = study.run_command("check")
    assert not cache_directory.exists()

    study.run_command()
    byte_count = sum(path.stat().st_size for path in list_entries(cache_directory))
    assert f"will hold {byte_count / 1e6:.1f} MB for 2 series" in printed

    (cache_directory / "notes.txt").write_text("not an entry")
    study.run_command("clean", "--keep-series-cache")
    assert len(list_entries(cache_directory)) == 2
    study.run_command("clean")
    assert [path.name for path in cache_directory.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("directory", "cause"),
    [
        ("bids/cache", "within the input data"),
        ("bids/derivatives/fmriprep", "within the input data"),
        ("study.toml", "a file is in the way"),
    ],
)
def test_unusable_cache_directory_is_rejected(study, directory, cause):
    study.add_run().write_file(data_keys=f'series_cache = "{directory}"')

    study.assert_input_error(cause, "[data] series_cache", command="check")
