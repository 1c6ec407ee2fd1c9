"""Reads the regions that give a build its splits: a file's, or those that a dataset records."""

import os

import numpy as np

from genobeam import storage
from genobeam.commands.build.config import BuildConfig
from genobeam.commands.track_planner import spread
from genobeam.core.arrays import TEXT
from genobeam.dataset import coordinates, layout, plan_file
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError
from genobeam.inputs.contigs import Contigs, is_mitochondrion
from genobeam.inputs.genome import GenomeReader
from genobeam.inputs.regions import Regions
from genobeam.records.encodings import reverse_complement

_SAMPLED_SHARDS = 8
_SAMPLED_BASES = 10_000
_SAME_GENOME = 0.9
"""The identity of a dataset's bases with the FASTA's, above which its coordinates hold here."""


def dataset_at(path: str | None) -> StoredDataset | None:
    """The dataset that --splits-from names, unless it names a file."""
    if not path:
        return None
    if not (storage.stat(path) is None if storage.is_remote(path) else os.path.isdir(path)):
        return None
    dataset = StoredDataset.open(path)
    if not storage.exists(dataset.path(layout.SEQUENCES)):
        raise InputError(f"{path} has no {layout.SEQUENCES}, so --splits-from cannot use it.")
    return dataset


def input_file(path: str) -> str:
    """The file whose content gives the splits."""
    dataset = dataset_at(path)
    return dataset.path(layout.SEQUENCES) if dataset else path


def decisions(config: BuildConfig) -> dict[str, str]:
    """What a dataset in --splits-from gives besides its sequences.bed: flanks and regions."""
    if (dataset := dataset_at(config.splits_from)) is None:
        return {}
    hashes = {info.file: info.sha256 for info in dataset.manifest.files}
    return {
        "the window length of --splits-from": str(dataset.schema.length),
        "the hash of the regions of --splits-from": str(hashes.get(layout.SPLITS))[:16],
    }


def of_dataset(dataset: StoredDataset) -> Regions:
    """A dataset's stored windows, flanks included, and the regions that it records."""
    splits, lengths = dataset.manifest.splits, dict(dataset.manifest.contigs)
    split = np.repeat(np.array(list(splits), TEXT), list(splits.values()))
    rows = dataset.coordinates | {"split": split, "is_free": np.zeros(len(split), bool)}
    if recorded := plan_file.regions_of(dataset):
        rows = coordinates.concatenate([rows, recorded])
        # They cover each contig, so the last of them ends where it does.
        order = np.argsort(recorded["end"], kind="stable")
        ends = recorded["chrom"][order].tolist(), recorded["end"][order].tolist()
        lengths = dict(zip(*ends, strict=True)) | lengths
    places = rows["chrom"], rows["start"], rows["end"]
    is_free = None if dataset.is_basenji else rows["is_free"]
    return Regions(dataset.folder, *places, rows["split"], lengths, is_free)


def other_bases(dataset: StoredDataset, contigs: Contigs, fasta: GenomeReader) -> str:
    """Words for how a sample of a dataset's bases differs from the FASTA's, if it does."""
    schema, rows = dataset.schema, dataset.coordinates
    if not schema.sequences:
        return ""
    shards = dataset.segments(range(len(rows["start"])))
    same = compared = 0
    for at in spread(len(shards), _SAMPLED_SHARDS).tolist():
        first = shards[at].first
        count = 1 + _SAMPLED_BASES // int(rows["end"][first] - rows["start"][first])
        numbers = range(first, first + min(count, shards[at].stop))
        for number, record in zip(numbers, dataset.records(numbers), strict=True):
            start, end = int(rows["start"][number]), int(rows["end"][number])
            contig = contigs.find(rows["chrom"][number])
            if contig is None or is_mitochondrion(contigs.names[contig]):
                continue
            letters = schema.codec.letters(record[schema.sequences[0]], end - start)
            letters = reverse_complement(letters) if record.get("strand") == "-" else letters
            stored = np.frombuffer(letters, "S1")
            here = np.frombuffer(fasta.fetch(contigs.names[contig], start, end).upper(), "S1")
            is_known = (stored != b"N") & (here != b"N")
            same, compared = same + (stored == here)[is_known].sum(), compared + is_known.sum()
    if same >= _SAME_GENOME * compared:
        return ""
    return f"only {same / compared:.0%} of a sample of its bases are the FASTA's"
