"""Shards as TFRecord files, each with an index of its blocks."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import cast, get_args

from genobeam import storage
from genobeam.core.threads import in_threads
from genobeam.dataset import layout
from genobeam.dataset.containers import found_index
from genobeam.dataset.containers.base import Container
from genobeam.dataset.containers.index import Block, Index
from genobeam.dataset.files import Files
from genobeam.dataset.manifest import Manifest, ShardInfo
from genobeam.dataset.output import damage
from genobeam.errors import ValidationError
from genobeam.records import blocks, example, tfrecord
from genobeam.records.batches import Batch
from genobeam.records.compression import Compression, inflate, inflate_block

_LONG_RUN = 8
"""From this many records in a row, it is quicker to inflate and check them together."""


class TFRecords(Container):
    name = "tfrecord"
    compressions = get_args(Compression)

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        self._compression = cast(Compression, manifest.compression)
        self._indexes: dict[str, Index] = {}

    def shard_files(self, split: str, number: int) -> tuple[str, ...]:
        return layout.shard_file(split, number), layout.index_file(split, number)

    def write(self, batches: Iterable[Batch], level: int | None) -> Iterator[tuple[int, bytes]]:
        schema = self.manifest.record_schema
        chunked = schema.record == "SequenceExample"
        serialized = (example.serialize_all(batch, schema.features, chunked) for batch in batches)
        framed = chain.from_iterable(map(tfrecord.framed_all, serialized))
        parts = []
        for count, data in blocks.compress(framed, self._compression, level):
            parts.append((count, len(data)))
            yield 0, data
        yield 1, Index.dump(parts)

    def stream(
        self, files: Files, shard: ShardInfo, start: int, stop: int
    ) -> Generator[bytes, None, None]:
        path, place = files.path(shard.file), 0
        with files.unchanged():
            _check_size(path, shard)
            block = self._entry(files, shard, start)
        try:
            if block is None:
                stream = tfrecord.Stream(inflate(files.chunks(shard.file), self._compression))
            else:
                stream, place = (
                    self._open(block, files.chunks(shard.file, block.start)),
                    block.first,
                )
            records = stream.records()
            for data in islice(records, stop - place):
                if place >= start:
                    yield data
                place += 1
            if place < stop:
                raise ValidationError(f"{path} has {place:,} records, not {shard.records:,}.")
            if stop == shard.records and next(records, None) is not None:
                raise ValidationError(f"{path} has more than its {shard.records:,} records.")
        except ValueError as error:
            raise tfrecord.unreadable(path, place, error) from None

    def fetch(self, files: Files, shard: ShardInfo, places: Sequence[int]) -> list[bytes]:
        path = files.path(shard.file)
        wanted = self._index(files, shard).blocks(places)
        try:
            contents = _read_blocks(path, [block for block, _ in wanted])
        except FileNotFoundError:
            raise ValidationError(f"{path} is missing.") from None
        records: list[bytes] = []
        for (block, within), content in zip(wanted, contents, strict=True):
            at, done = block.first, len(records)
            try:
                if _LONG_RUN <= len(within) == within[-1] - within[0] + 1:
                    stream = self._open(block, iter([content]))
                    stream.skip(within[0] - at)
                    records.extend(islice(stream.records(), len(within)))
                else:
                    stream = self._open_whole(block, content)
                    stream.read(block.skip)
                    for place in within:
                        stream.skip(place - at)
                        if (found := stream.record()) is None:
                            break
                        records.append(found)
                        at = place + 1
                if len(records) < done + len(within):
                    raise ValueError("it is cut short")
            except ValueError as error:
                raise tfrecord.unreadable(path, places[len(records)], error) from None
        return records

    def _open(self, block: Block, chunks: Iterator[bytes]) -> tfrecord.Stream:
        """The rest of a shard, from the first record of a block."""
        if self._compression != "none":
            chunks = inflate(block.aligned(chunks), "raw", block.history())
        stream = tfrecord.Stream(chunks)
        stream.read(block.skip)
        return stream

    def _open_whole(self, block: Block, content: bytes) -> tfrecord.Stream:
        chunks = iter([content])
        if self._compression != "none":
            chunks = inflate_block(b"".join(block.aligned(chunks)), block.history())
        return tfrecord.Stream(chunks)

    def _entry(self, files: Files, shard: ShardInfo, place: int) -> Block | None:
        """The block to stream from. Making an index would cost more than reading up to it."""
        path = files.path(shard.file)
        if place == 0 or not (shard.parts or found_index.is_cached(path, shard)):
            return None
        ((block, _),) = self._index(files, shard).blocks([place])
        return block

    def _index(self, files: Files, shard: ShardInfo) -> Index:
        if shard.file not in self._indexes:
            path = files.path(shard.file)
            with files.unchanged():
                _check_size(path, shard)
                if shard.parts:
                    index = Index.load(files.path(shard.parts[0].file), shard.parts[0])
                else:
                    index = found_index.load(path, shard, self._compression)
            self._indexes[shard.file] = index
        return self._indexes[shard.file]


def _check_size(path: str, shard: ShardInfo) -> None:
    if problem := damage(path, shard, thorough=False):
        raise ValidationError(f"{path} {problem}.")


def _read_blocks(path: str, wanted: list[Block]) -> list[bytes]:
    if storage.is_remote(path):
        return list(in_threads(lambda block: storage.read(path, block.start, block.size), wanted))
    contents = []
    with open(path, "rb", buffering=0) as file:
        for block in wanted:
            file.seek(block.start)
            contents.append(file.read(block.size))
    return contents
