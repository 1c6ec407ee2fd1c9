"""Reads every record of a shard back through tf.data, and checks it."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from genobeam import storage
from genobeam.core.arrays import Array, Columns
from genobeam.dataset.manifest import Manifest, ShardInfo
from genobeam.dataset.output import damage
from genobeam.errors import ValidationError, quote
from genobeam.records.schema import Schema
from genobeam.validation import tf_reading
from genobeam.validation.checks import Check, Mismatch, Observer
from genobeam.windows.order import salted_hash


def validate_shard(
    path: str,
    info: ShardInfo,
    manifest: Manifest,
    rows: Columns,
    *,
    check: Check | None = None,
    deep: bool = False,
    observers: Sequence[Observer] = (),
    advance: Callable[[int], None] = lambda done: None,
) -> None:
    """Raises a ValidationError that names the shard, if anything about it is wrong.

    Args:
        path: The shard.
        info: Its size, checksum and count.
        manifest: Its dataset.
        rows: What its records' features are known to be.
        check: Re-derives a seeded sample of the records.
        deep: Gives `check` every record.
        observers: See every batch that passes.
        advance: Hears how many more records have passed.
    """
    schema, at = manifest.record_schema, 0
    sample = range(info.records) if deep else _sample(info, rows, manifest)
    try:
        with storage.local_copy(path) as local:
            if problem := damage(local, info):
                raise ValidationError(f"{path} {problem}.")
            for batch in tf_reading.batches(local, manifest.compression, schema):
                count = len(next(iter(batch.values())))
                if at + count > info.records:
                    raise ValidationError(f"{path} has more than its {info.records:,} records.")
                expected = {name: column[at : at + count] for name, column in rows.items()}
                for place, problem in _problems(batch, expected, schema):
                    raise ValidationError(f"{path}, record {at + place}: {problem}.")
                if check is not None:
                    for index in filter(sample.__contains__, range(at, at + count)):
                        _rederive(check, index, batch, index - at, path)
                for observer in observers:
                    observer.add(batch)
                at += count
                advance(count)
    except FileNotFoundError:
        raise ValidationError(f"{path} is missing.") from None
    except tf_reading.Unreadable as error:
        raise ValidationError(f"{path} cannot be read after {at:,} records: {error}.") from None
    if at != info.records:
        raise ValidationError(f"{path} has {at:,} records, not {info.records:,}.")


def _sample(info: ShardInfo, rows: Columns, manifest: Manifest) -> set[int]:
    """Two records, and one of each special kind, whose faults chance would rarely show."""
    order = np.argsort(salted_hash(manifest.fingerprint + info.file, np.arange(info.records)))
    kinds = [rows["strand"] == "-"] if "strand" in rows else []
    if "start" in rows:
        lengths = [manifest.contigs.get(chrom, 0) for chrom in rows["chrom"].tolist()]
        kinds += [rows["start"] < 0, rows["end"] > np.array(lengths)]
    if "alt" in rows:
        change = np.strings.str_len(rows["alt"]) - np.strings.str_len(rows["ref"])
        kinds += [change < 0, change > 0]
    return {*order[:2].tolist(), *(int(order[kind[order].argmax()]) for kind in kinds)}


def _rederive(check: Check, index: int, batch: Columns, place: int, path: str) -> None:
    try:
        check(index, {name: column[place] for name, column in batch.items()})
    except Mismatch as error:
        raise ValidationError(f"{path}, record {index}: {error}.") from None


def _problems(batch: Columns, expected: Columns, schema: Schema) -> Iterator[tuple[int, str]]:
    """(place in the batch, what is wrong)."""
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
