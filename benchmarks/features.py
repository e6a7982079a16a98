"""Time every feature, through the command line and through Python, on inputs of two sizes.

    python benchmarks/features.py DIRECTORY [--filter REGEX] [--timings FILE]

Everything runs once, on one core, and starts from the finished results of the stages that it needs. The
command line's times include start-up. Python's are from a process that has already run the feature once.
A feature that does not write its outputs is an error.

The simulated inputs are kept in DIRECTORY. Each measurement is appended to the timings file, and those that
it already holds are not repeated, so an interrupted run resumes. Delete the file to measure again.
"""

import argparse
import itertools
import re
import tempfile
from pathlib import Path

import pandas as pd
from feature_timing import behavior, commands, maps, runs
from feature_timing.inputs import write_inputs
from feature_timing.timing import FeatureTimer
from measure import print_table
from threadpoolctl import threadpool_limits

SCALES = ("small", "large")
INTERFACES = ("command", "python")
TIMING_KEY = ["feature", "interface", "scale"]
HEADER = ["feature", "participants", "command, s", "10x", "Python, s", "10x", "growth"]


class TimingLog:
    """A TSV file with a row for each measurement.

    Attributes
    ----------
    seconds : dict
        By the values of `TIMING_KEY`.
    """

    def __init__(self, path):
        self._path = path
        if not path.exists():
            self._append_row([*TIMING_KEY, "seconds"])
        self.seconds = pd.read_csv(path, sep="\t", index_col=TIMING_KEY)["seconds"].to_dict()

    def add(self, key, seconds):
        self.seconds[key] = seconds
        self._append_row([*key, f"{seconds:.4f}"])

    def _append_row(self, cells):
        with self._path.open("a", encoding="utf-8") as file:
            print(*cells, sep="\t", file=file)


def list_features():
    """List every `Feature`, in the order of the table."""
    return [feature for module in (behavior, runs, maps, commands) for feature in module.generate_features()]


def time_feature(feature, cells, timer, log):
    """Measure the `cells`, pairs of interface and scale, that `log` lacks. Return the row, with NaN gaps."""
    sizes = dict(zip(SCALES, feature.setup.sizes))
    pending = [
        (interface, scale)
        for interface, scale in cells
        if interface in feature.interfaces and (feature.name, interface, scale) not in log.seconds
    ]
    if pending:
        timer.measure(feature, "python", sizes["small"])  # imports and compiles
    for interface, scale in pending:
        log.add((feature.name, interface, scale), timer.measure(feature, interface, sizes[scale]))

    row = {}
    for interface, scale in itertools.product(INTERFACES, SCALES):
        row[f"{interface} {scale}"] = log.seconds.get((feature.name, interface, scale), float("nan"))
    row["growth"] = row["python large"] / row["python small"]
    return row


def format_row(name, feature, values):
    cells = ["" if pd.isna(value) else f"{value:.{2 if value < 1 else 1}f}" for value in values]
    return [name, feature.setup.sizes[0], *cells]


def generate_rows(features, cells, timer, log):
    """Yield the rows of the table. The catalogue's models share two."""
    models = [feature for feature in features if feature.name.startswith(behavior.MODEL_PREFIX)]
    if models:
        # A model's large command would only repeat Python's time plus the start-up, for each of many models.
        model_cells = [cell for cell in cells if cell != ("command", "large")]
        table = pd.DataFrame([time_feature(model, model_cells, timer, log) for model in models])
        yield format_row(f"median of {len(models)} models", models[0], table.median())
        slowest_index = table.drop(columns="growth").sum(axis=1).argmax()
        slowest_model = models[slowest_index]
        yield format_row(f"slowest {slowest_model.name}", slowest_model, table.iloc[slowest_index])
    for feature in features:
        if feature not in models:
            row = time_feature(feature, cells, timer, log)
            yield format_row(feature.name, feature, row.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--filter", default="", help="a regular expression that selects features by name")
    parser.add_argument("--timings", type=Path, help="default: timings.tsv in DIRECTORY")
    parser.add_argument("--scales", nargs="+", choices=SCALES, default=SCALES)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    arguments = parser.parse_args()
    features = [feature for feature in list_features() if re.search(arguments.filter, feature.name)]
    if not features:
        parser.error(f"--filter {arguments.filter} matches no feature")

    directory = arguments.directory.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    input_directory = directory / "inputs"
    log = TimingLog(arguments.timings or directory / "timings.tsv")
    with tempfile.TemporaryDirectory(dir=directory) as scratch_name:
        scratch_directory = Path(scratch_name)
        if not input_directory.exists():  # an interruption must leave no partial inputs
            write_inputs(scratch_directory / "inputs")
            (scratch_directory / "inputs").rename(input_directory)
        timer = FeatureTimer(input_directory, scratch_directory)
        cells = list(itertools.product(arguments.interfaces, arguments.scales))
        print_table(HEADER, generate_rows(features, cells, timer, log))


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
