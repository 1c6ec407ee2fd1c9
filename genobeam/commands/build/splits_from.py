"""Reads --splits-from, which is a file or a dataset, and applies it."""

import os

import numpy as np

from genobeam import storage
from genobeam.commands.build.config import BuildConfig
from genobeam.core.arrays import TEXT
from genobeam.core.notes import Notes
from genobeam.dataset import layout
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError
from genobeam.inputs.alignment import read_alignment
from genobeam.inputs.regions import Regions, read_regions
from genobeam.inputs.text import TextFile
from genobeam.windows import borrowed
from genobeam.windows.windows import Windows


def input_file(path: str) -> str:
    """The file whose content gives the splits."""
    dataset = _dataset(path)
    return dataset.path(layout.SEQUENCES) if dataset else path


def decisions(config: BuildConfig) -> dict[str, str]:
    """A dataset's sequences.bed leaves out the flanks, which count here."""
    dataset = _dataset(config.splits_from) if config.splits_from else None
    if dataset is None:
        return {}
    return {"the window length of --splits-from": str(dataset.schema.length)}


def assign(windows: Windows, path: str, config: BuildConfig, notes: Notes) -> Windows:
    if dataset := _dataset(path):
        rows, splits = dataset.coordinates, dataset.manifest.splits
        split = np.repeat(np.array(list(splits), TEXT), list(splits.values()))
        places = rows["chrom"], rows["start"], rows["end"]
        regions = Regions(path, *places, split, dataset.manifest.contigs)
    else:
        regions = read_regions(TextFile(path, config.text_encoding, notes), notes)
    if config.alignment is None:
        return borrowed.by_position(windows, regions, notes)
    alignment = read_alignment(TextFile(config.alignment, config.text_encoding, notes))
    return borrowed.by_orthologue(windows, regions, alignment, config.aligned_as, notes)


def _dataset(path: str) -> StoredDataset | None:
    if not (storage.stat(path) is None if storage.is_remote(path) else os.path.isdir(path)):
        return None
    dataset = StoredDataset.open(path)
    if not storage.exists(dataset.path(layout.SEQUENCES)):
        raise InputError(f"{path} has no {layout.SEQUENCES}, so --splits-from cannot use it.")
    return dataset
