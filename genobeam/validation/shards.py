"""Checks every record of a shard as it is read back. Builds and `validate` both come here."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import chain

import numpy as np

from genobeam.arrays import Array, Columns, numbered, salted_hash
from genobeam.dataset.layout import Locate
from genobeam.dataset.manifest import Manifest, ShardInfo
from genobeam.errors import ValidationError, quote
from genobeam.records.batches import count
from genobeam.records.schema import Schema
from genobeam.validation.checks import Check, Mismatch, Observer
from genobeam.validation.read_back import READ_BACKS, Unreadable


def validate_shard(
    locate: Locate,
    info: ShardInfo,
    manifest: Manifest,
    rows: Columns,
    *,
    checker: AbstractContextManager[Check | None] | None = None,
    deep: bool = False,
    observers: Sequence[Observer] = (),
    advance: Callable[[int], None] = lambda done: None,
) -> None:
    """Raises a ValidationError that names the shard and the record, if anything is wrong.

    Args:
        locate: Gives the path of each of the dataset's files.
        info: The shard's size, checksum and count.
        manifest: Its dataset.
        rows: What its records' features are known to be.
        checker: Opens the inputs, for a check that derives a seeded sample of the records again.
        deep: Gives that check every record.
        observers: See every batch that passes.
        advance: Hears how many more records have passed.
    """
    sample = range(info.records) if deep else _sample(info, rows, manifest)
    path, faults = locate(info.file), list[str]()
    read_back = READ_BACKS[manifest.container](locate, info, manifest, faults)
    at, schema = 0, manifest.record_schema
    with checker or nullcontext() as check, closing(read_back) as batches:
        try:
            for batch in batches:
                places = range(at, at + count(batch))
                if places.stop > info.records:
                    raise ValidationError(f"{path} has more than its {info.records:,} records.")
                planned = {name: column[at : places.stop] for name, column in rows.items()}
                problems = _problems(batch, planned, schema)
                if check is not None:
                    problems = chain(problems, _mismatches(check, batch, places, sample))
                if found := next(problems, None):
                    window = _window(rows, place := at + found[0])
                    raise ValidationError(f"{path}, record {place}: {found[1]}.{window}")
                for observer in observers:
                    observer.add(batch)
                advance(len(places))
                at = places.stop
            if at != info.records:
                faults.append(f"{path} has {at:,} records, not {info.records:,}.")
        except FileNotFoundError:
            faults = [f"{path} is missing."]
        except Unreadable as error:
            faults.append(
                f"{path} cannot be read at record {at} of its {info.records:,} records: {error}."
                f"{_window(rows, at)}"
            )
        except ValidationError as error:
            faults.append(str(error))
    if faults:
        raise ValidationError(" ".join(dict.fromkeys(faults)))


def _window(rows: Columns, place: int) -> str:
    """Returns a sentence that says where a record is in the genome, if that is known."""
    if "start" not in rows or place >= len(rows["start"]):
        return ""
    return f" Its window is {rows['chrom'][place]}:{rows['start'][place]}-{rows['end'][place]}."


def _sample(info: ShardInfo, rows: Columns, manifest: Manifest) -> list[int]:
    """Picks two records, and one of each special kind, whose faults chance would rarely show."""
    hashes = salted_hash(manifest.fingerprint + info.file, np.arange(info.records))
    kinds = [rows["strand"] == "-"] if "strand" in rows else []
    if "start" in rows:
        names, places = numbered(manifest.contig_names(rows))
        lengths = np.array([manifest.contigs.get(name, 0) for name in names])
        kinds += [rows["start"] < 0, rows["end"] > lengths[places]]
    if "alt" in rows:
        change = np.strings.str_len(rows["alt"]) - np.strings.str_len(rows["ref"])
        kinds += [change < 0, change > 0]
    chosen = set(np.argpartition(hashes, min(1, info.records - 1))[:2].tolist())
    members = (np.flatnonzero(kind) for kind in kinds if kind.any())
    return sorted(chosen.union(int(each[hashes[each].argmin()]) for each in members))


def _mismatches(
    check: Check, batch: Columns, places: range, sample: Sequence[int]
) -> Iterator[tuple[int, str]]:
    """Yields the place in the batch of each record that differs from its inputs, and how."""
    for index in sample[bisect_left(sample, places.start) : bisect_left(sample, places.stop)]:
        place = index - places.start
        try:
            check(index, {name: column[place] for name, column in batch.items()})
        except Mismatch as error:
            yield place, str(error)


def _problems(batch: Columns, expected: Columns, schema: Schema) -> Iterator[tuple[int, str]]:
    """Yields the place in the batch of each record that is unplanned or illegal, and how."""
    for name, planned in expected.items():
        if name in batch and (differs := batch[name] != planned).any():
            at = int(differs.reshape(len(planned), -1).any(axis=1).argmax())
            yield at, f"its {name} is {quote(batch[name][at])}, not {quote(planned[at])} as planned"
    length = schema.length or int(batch["length"][0])
    for name, values in batch.items():
        if name in schema.sequences:
            if values.shape[1:] != schema.codec.shape(length):
                yield 0, f"its {name} does not have {length:,} bases"
            elif not schema.codec.is_legal(values, length):
                at = [schema.codec.is_legal(record, length) for record in values].index(False)
                yield at, f"its {name} is not a legal {schema.encoding} encoding"
        elif not _is_sound(values):
            at = [_is_sound(record) for record in values].index(False)
            yield at, f"its {name} has a value that is not {_RULES[values.dtype.kind]}"


_RULES = {"f": "finite", "b": "0 or 1"}


def _is_sound(values: Array) -> bool:
    if values.dtype == np.float16:  # by its bits: NumPy's float16 arithmetic is slow
        return bool((values.view(np.uint16) & 0x7C00).max(initial=0) != 0x7C00)
    if values.dtype.kind == "f":
        return bool(np.isfinite(values).all())
    return values.dtype.kind != "b" or bool(values.view(np.uint8).max(initial=0) <= 1)
