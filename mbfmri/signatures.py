"""Content signatures of files and of mbfmri's own code."""

import hashlib
import os
import time
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from isal.isal_zlib import crc32

_PACKAGE_DIRECTORY = Path(__file__).parent
_PRESENTATION_MODULES = ("report", "plots", "cli.py")
_NUMERICAL_LIBRARIES = ("numpy", "scipy", "pandas", "numba", "nibabel", "nilearn", "statsmodels", "formulaic")

# gzip and zip files end in checksums of their content, so the tail identifies the whole file.
_CHECKSUMMED_SUFFIXES = (".gz", ".mgz", ".npz")
_TAIL_BYTES = 32_768
_CHUNK_BYTES = 1 << 22
_MIN_MEMOIZED_BYTES = 1 << 20
# A file system's clock may be this coarse, so a newer file could change again without a new time stamp.
_CLOCK_RESOLUTION_NS = 2_000_000_000


def compute_signature(path: Path) -> str | None:
    """Return the size and CRC-32 of a file, or None if there is no such file."""
    if not path.is_file():
        return None
    size = path.stat().st_size
    checksum = 0
    with path.open("rb") as file:
        if path.suffix in _CHECKSUMMED_SUFFIXES:
            file.seek(max(0, size - _TAIL_BYTES))
        while chunk := file.read(_CHUNK_BYTES):
            checksum = crc32(chunk, checksum)
    return f"{size}:{checksum}"


def compute_input_signature(path: Path, memo_directory: Path) -> str | None:
    """Return `compute_signature`, reading a large uncompressed file only once.

    The memo's key includes the inode and the status change time, which differ after any write, rename or
    copy, even one that preserves the modification time. Nothing is saved unless `memo_directory` exists.
    """
    if not path.is_file():
        return None
    status = path.stat()
    if path.suffix in _CHECKSUMMED_SUFFIXES or status.st_size < _MIN_MEMOIZED_BYTES:
        return compute_signature(path)

    identity = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n"
    memo_path = memo_directory / hashlib.sha256(os.fsencode(path)).hexdigest()
    with suppress(OSError, UnicodeError):
        memo = memo_path.read_text(encoding="utf-8")
        if memo.startswith(identity) and memo.endswith("."):  # the period marks a complete write
            return memo[len(identity) : -1]

    is_settled = time.time_ns() - status.st_ctime_ns > _CLOCK_RESOLUTION_NS
    signature = compute_signature(path)
    if is_settled and memo_directory.is_dir():
        with suppress(OSError):  # without a memo, the file is only read again
            memo_path.write_text(f"{identity}{signature}.", encoding="utf-8")
    return signature


@cache
def get_library_versions() -> dict[str, str]:
    """Return the installed version of each library that can change a number."""
    return {name: metadata.version(name) for name in _NUMERICAL_LIBRARIES}


@cache
def hash_code(include_presentation: bool = False) -> str:
    """Return a hash of mbfmri's source and of the versions of its numerical libraries.

    The report, the plots and the command line change no number, and count only with `include_presentation`.
    """
    digest = hashlib.sha256(repr(get_library_versions()).encode())
    for path in sorted(_PACKAGE_DIRECTORY.rglob("*")):
        relative_path = path.relative_to(_PACKAGE_DIRECTORY)
        is_presentation = relative_path.parts[0] in _PRESENTATION_MODULES
        is_source = path.suffix in (".py", ".html", ".css", ".js", ".toml", ".tsv", ".gz")
        if is_source and (include_presentation or not is_presentation):
            digest.update(relative_path.as_posix().encode())
            digest.update(path.read_bytes())
    return digest.hexdigest()


def is_running_code(code_hash: str) -> bool:
    """Return whether `code_hash` is one of the two that `hash_code` gives."""
    return code_hash in (hash_code(), hash_code(include_presentation=True))
