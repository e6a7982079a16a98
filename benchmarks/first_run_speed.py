"""Time the first run after installing, which compiles the kernels, against a later one.

    python benchmarks/first_run_speed.py DIRECTORY [--commands run demo] [--repeats 1]

`run` analyses the example study, and `demo` also simulates it. Every run is a whole command on one core, into
an empty output directory. The first has an empty NUMBA_CACHE_DIR, which the later one reuses. Both have the
bytecode that pip writes when it installs a package. The first should take at most 1.4 times as long.
"""

import argparse
import compileall
import os
import shutil
from pathlib import Path
from statistics import median_low

from measure import MBFMRI, measure_command, print_table

import mbfmri

STUDY_PATH = Path(__file__).parents[1] / "pipelines/tobia2016.toml"
# The arguments that precede the output directory.
COMMANDS = {"run": ["run", STUDY_PATH, "--output"], "demo": ["demo"]}


def time_command(name, output_directory):
    shutil.rmtree(output_directory, ignore_errors=True)
    return measure_command([*MBFMRI, *COMMANDS[name], output_directory, "--quiet"]).seconds


def time_pair(name, directory):
    """Return the seconds of a run with an empty cache of kernels, and of the next run."""
    cache_directory = directory / "numba_cache"
    shutil.rmtree(cache_directory, ignore_errors=True)
    os.environ["NUMBA_CACHE_DIR"] = str(cache_directory)
    first_seconds = time_command(name, directory / name)
    later_seconds = time_command(name, directory / name)
    return first_seconds, later_seconds


def measure_row(name, directory, repeat_count):
    """Return the table's row for the pair of runs that has the median ratio."""
    pairs = [time_pair(name, directory) for _ in range(repeat_count)]
    ratio, first_seconds, later_seconds = median_low((first / later, first, later) for first, later in pairs)
    return name, f"{first_seconds:.1f}", f"{later_seconds:.1f}", f"{ratio:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    compileall.compile_dir(Path(mbfmri.__file__).parent, quiet=1)
    directory = arguments.directory.resolve()
    rows = (measure_row(name, directory, arguments.repeats) for name in arguments.commands)
    print_table(["command", "first run, s", "later run, s", "ratio"], rows)


if __name__ == "__main__":
    main()
