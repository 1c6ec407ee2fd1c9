"""Turns a genome into validated TFRecord training data, and reads it back.

The names in `__all__`, here and in `genobeam.transforms`, are the public API.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from genobeam.errors import GenobeamError, InputError, OutputBusyError, ValidationError
from genobeam.version import __version__ as __version__

if TYPE_CHECKING:
    from genobeam.options.build import BuildConfig
    from genobeam.pipeline.api import build
    from genobeam.reading.dataset import Dataset, combine, count, open_dataset, torch_loader
    from genobeam.records.encodings import one_hot_decode, one_hot_encode
    from genobeam.records.feature import Feature

__all__ = [
    "BuildConfig",
    "Dataset",
    "Feature",
    "GenobeamError",
    "InputError",
    "OutputBusyError",
    "ValidationError",
    "build",
    "combine",
    "count",
    "one_hot_decode",
    "one_hot_encode",
    "open_dataset",
    "torch_loader",
]

_MODULES = {
    "BuildConfig": "options.build",
    "Dataset": "reading.dataset",
    "Feature": "records.feature",
    "build": "pipeline.api",
    "combine": "reading.dataset",
    "count": "reading.dataset",
    "one_hot_decode": "records.encodings",
    "one_hot_encode": "records.encodings",
    "open_dataset": "reading.dataset",
    "torch_loader": "reading.dataset",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that reading a dataset does not load the pipeline."""
    if name not in _MODULES:
        raise AttributeError(f"module 'genobeam' has no attribute {name!r}")
    return getattr(import_module(f"genobeam.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
