"""The location of the templates that nilearn ships."""

from importlib.util import find_spec
from pathlib import Path


def find_nilearn_data(relative_path: str) -> Path:
    """Find a file or directory of nilearn's, without the second that importing ``nilearn.datasets`` takes."""
    module_spec = find_spec("nilearn")
    assert module_spec is not None and module_spec.origin is not None
    return Path(module_spec.origin).parent / "datasets/data" / relative_path
