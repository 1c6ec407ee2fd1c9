"""For each container, a way to read a shard that shares no code with its writer."""

import struct
import zlib
from collections.abc import Callable, Generator
from typing import cast

from genobeam import storage
from genobeam.core.arrays import Columns
from genobeam.dataset.manifest import Manifest, ShardInfo
from genobeam.dataset.output import damage
from genobeam.records.compression import Compression
from genobeam.validation import tf_reading

Locate = Callable[[str], str]
"""The path of a dataset's file, by its name."""

_BLOCKS_TRIED = 4


def _tfrecord(
    locate: Locate, info: ShardInfo, manifest: Manifest, faults: list[str]
) -> Generator[Columns, None, None]:
    path = locate(info.file)
    with storage.local_copy(path) as local:
        if problem := damage(local, info):
            faults.append(f"{path} {problem}.")
        if not storage.exists(local):
            raise FileNotFoundError(path)
        compression = cast(Compression, manifest.compression)
        yield from tf_reading.batches(local, compression, manifest.record_schema)
        for part in info.parts:
            index = locate(part.file)
            if problem := damage(index, part):
                faults.append(f"{index} {problem}.")
            elif not faults and not _index_fits(index, local, info, compression != "none"):
                faults.append(f"{index} does not give the blocks of {path}.")


def _index_fits(index: str, shard: str, info: ShardInfo, is_compressed: bool) -> bool:
    """Whether it accounts for every record, and some of its blocks hold what it says alone."""
    entries = list(struct.iter_unpack("<qq", storage.read(index)))
    blocks = len(entries) - 1
    for number in {*range(0, blocks, blocks // _BLOCKS_TRIED + 1), blocks - 1}:
        (first, start), (after, stop) = entries[number : number + 2]
        content, at, count = storage.read(shard, start, stop - start), 0, 0
        try:
            content = zlib.decompressobj(-15).decompress(content) if is_compressed else content
        except zlib.error:
            return False
        while at < len(content):
            at += 16 + int.from_bytes(content[at : at + 8], "little")
            count += 1
        if (at, count) != (len(content), after - first):
            return False
    return (entries[0][0], entries[-1][0]) == (0, info.records)


def _zarr(
    locate: Locate, info: ShardInfo, manifest: Manifest, faults: list[str]
) -> Generator[Columns, None, None]:
    from genobeam.dataset.containers.zarr_reader import SplitReader

    for part in info.all_files:
        if problem := damage(locate(part.file), part):
            faults.append(f"{locate(part.file)} {problem}.")
    yield from SplitReader(locate, manifest, info.split).batches(info, 0, info.records)


READERS = {"tfrecord": _tfrecord, "zarr": _zarr}
"""Each gives a shard's records in batches, and adds what is wrong with its files to `faults`.

A file with a wrong checksum is read all the same, to find the record.
"""
