"""Beam transforms for your own pipelines. They give the same records as `genobeam build`."""

from genobeam.transforms.build import BuildDataset
from genobeam.transforms.examples import ToExample
from genobeam.transforms.read import ReadDataset
from genobeam.transforms.targets import AddTargets
from genobeam.transforms.validate import ValidateDataset
from genobeam.transforms.windows import OneHotEncode, ReadWindows
from genobeam.transforms.write import WriteDataset

__all__ = [
    "AddTargets",
    "BuildDataset",
    "OneHotEncode",
    "ReadDataset",
    "ReadWindows",
    "ToExample",
    "ValidateDataset",
    "WriteDataset",
]
