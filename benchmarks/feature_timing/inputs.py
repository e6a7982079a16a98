"""The simulated inputs of every feature, each at two sizes. A path ends in its number of participants."""

import itertools

import numpy as np
import pandas as pd
from scipy import ndimage

import mbfmri
from mbfmri.behavior.catalog import MODELS
from mbfmri.simulate.geometry import (
    FSAVERAGE5_VERTEX_COUNT,
    make_brain_space,
    make_parcel_labels,
    make_surface_space,
)
from mbfmri.spaces.formats import format_map_path
from mbfmri.spaces.mesh_files import write_mesh
from mbfmri.tabular.io import write_table

# The numbers of participants, by kind of input.
MODEL_SIZES = (4, 40)
TABLE_SIZES = (16, 160)
BOLD_SIZES = (3, 30)
SURFACE_SIZES = (1, 10)

TRIAL_COUNT = 120
PARCEL_COUNT = 400
CIFTI_VERTEX_COUNT = 2562
# The flags of `mbfmri simulate` for each BIDS data set, besides the task.
DATA_SETS = {
    "volumes": (BOLD_SIZES, {"voxel_size": 4, "atlas": True}),
    "gifti": (SURFACE_SIZES, {"space": "fsaverage5", "atlas": True}),
    "cifti": (SURFACE_SIZES, {"space": "fsLR", "vertices": CIFTI_VERTEX_COUNT}),
}


def write_inputs(directory):
    """Simulate the inputs of every feature into `directory`."""
    rng = np.random.default_rng(0)
    for size in TABLE_SIZES:
        participant_ids = _make_participant_ids(size)
        _write_participants(directory / f"participants{size}.tsv", participant_ids, rng)
        _write_choices(directory / f"trials{size}.tsv", "q_learning", participant_ids, rng)
        _write_ratings(directory / f"ratings{size}.tsv", participant_ids, rng)
        _write_volume_maps(directory / f"maps{size}", participant_ids, rng)
        _write_parcel_maps(directory / f"maps{size}", participant_ids, rng)
    _write_surface_maps(directory, rng)
    _write_atlas(directory / "atlas.nii.gz")
    _write_model_choices(directory / "models")
    for name, (sizes, settings) in DATA_SETS.items():
        for size in sizes:
            mbfmri.simulate_study(directory / f"{name}{size}", task="bandit", participants=size, **settings)
    for size in BOLD_SIZES:
        _write_signals(directory / f"signals{size}.tsv", directory / f"volumes{size}", rng)


def _make_participant_ids(size):
    return [f"sub-{index:03}" for index in range(size)]


def _write_participants(path, participant_ids, rng):
    size = len(participant_ids)
    columns = {
        "participant_id": participant_ids,
        "group": np.resize(["a", "b"], size),
        "age": rng.normal(size=size),
    }
    write_table(pd.DataFrame(columns), path)


def _write_choices(path, model_name, participant_ids, rng):
    """Write the trials of agents whose parameters are drawn from the model's priors."""
    parameters = pd.DataFrame({"participant_id": participant_ids})
    for name, parameter in MODELS[model_name].parameters.items():
        values = parameter.prior.sample(rng, len(participant_ids))
        parameters[name] = np.clip(values, parameter.low, parameter.high)
    write_table(mbfmri.simulate_choices(model_name, parameters, n_trials=TRIAL_COUNT), path)


def _write_model_choices(directory):
    """Write each model's trials. They have their own seed, so a new model changes no other input."""
    for model_name, size in itertools.product(MODELS, MODEL_SIZES):
        path = directory / f"{model_name}{size}.tsv"
        _write_choices(path, model_name, _make_participant_ids(size), np.random.default_rng(size))


def _write_ratings(path, participant_ids, rng):
    """Write ten ratings of each participant in each of two conditions."""
    levels = {"participant_id": participant_ids, "condition": ["pre", "post"], "item": range(10)}
    table = pd.MultiIndex.from_product(levels.values(), names=levels).to_frame(index=False)
    participant_means = rng.normal(size=len(participant_ids)).repeat(len(table) // len(participant_ids))
    table["rating"] = participant_means + rng.normal(size=len(table))
    write_table(table, path)


def _write_signals(path, bids_directory, rng):
    """Write a random signal for each trial of a data set, as if another program had fitted it."""
    tables = []
    for events_path in sorted(bids_directory.glob("sub-*/func/*_events.tsv")):
        events = mbfmri.read_table(events_path)
        choices = events.loc[events["trial_type"] == "choice", ["trial", "choice"]]
        tables.append(choices.assign(participant_id=events_path.parents[1].name))
    trials = pd.concat(tables)
    write_table(trials.assign(surprise=rng.normal(size=len(trials))), path)


def _write_volume_maps(directory, participant_ids, rng):
    """Write whole-brain maps of smooth noise at 5 mm: two conditions, and a variance."""
    brain = make_brain_space(5, whole_brain=True)
    for participant_id in participant_ids:
        for condition in ("pre", "post"):
            volume = ndimage.gaussian_filter(rng.normal(size=brain.mask.shape), 1)
            values = brain.extract_features(volume)
            brain.write_data(values, directory / f"{participant_id}_{condition}.nii.gz")
        variances = rng.uniform(0.005, 0.015, brain.n_features)
        brain.write_data(variances, directory / f"variance/{participant_id}.nii.gz")


def _write_parcel_maps(directory, participant_ids, rng):
    names = [f"parcel{index}" for index in range(PARCEL_COUNT)]
    for participant_id in participant_ids:
        table = pd.DataFrame({"parcel": names, "value": rng.normal(size=PARCEL_COUNT)})
        write_table(table, directory / f"{participant_id}.tsv")


def _write_surface_maps(directory, rng):
    """Write GIFTI and CIFTI maps of smooth noise, and the meshes of the latter."""
    gifti_space = make_surface_space(FSAVERAGE5_VERTEX_COUNT, voxel_size=None)
    cifti_space = make_surface_space(CIFTI_VERTEX_COUNT, voxel_size=4)
    for hemisphere, mesh in cifti_space.meshes.items():
        write_mesh(mesh, directory / f"{hemisphere}.surf.gii", hemisphere)
    for space in (gifti_space, cifti_space):
        smooth = space.make_smoother(8)
        for size in TABLE_SIZES:
            for participant_id in _make_participant_ids(size):
                values = smooth(rng.standard_normal(space.n_features, np.float32))
                path = format_map_path(f"maps{size}/{participant_id}_statmap", space.map_format)
                space.write_data(values, directory / path)


def _write_atlas(path):
    """Write 64 parcels of the whole brain, on a finer grid than the maps."""
    brain = make_brain_space(2, whole_brain=True)
    brain.write_data(make_parcel_labels(brain), path, fill_value=0)
