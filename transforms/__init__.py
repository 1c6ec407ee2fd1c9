"""Beam transforms for your own pipelines. They give the same records as `genobeam build`."""

from genobeam.transforms.dataset import BuildDataset, ReadDataset, ValidateDataset
from genobeam.transforms.windows import AddTargets, OneHotEncode, PlanWindows, ReadWindows
from genobeam.transforms.write import ToExample, WriteDataset

__all__ = [
    "AddTargets",
    "BuildDataset",
    "OneHotEncode",
    "PlanWindows",
    "ReadDataset",
    "ReadWindows",
    "ToExample",
    "ValidateDataset",
    "WriteDataset",
]
