"""Plans the dataset of `WriteDataset`, on a worker, once all its records wait in parts."""

import os
import tempfile
from dataclasses import replace
from functools import cached_property
from itertools import chain, pairwise
from typing import cast

import numpy as np
import xxhash

from genobeam.commands.leak_planner import LeakPlanner
from genobeam.commands.planner import Planner
from genobeam.commands.write import parts
from genobeam.commands.write.config import Facts, WriteConfig
from genobeam.commands.write.elements import check_alike
from genobeam.commands.write.source import PartsSource
from genobeam.core.arrays import Columns, Ints
from genobeam.core.notes import Notes
from genobeam.core.spans import Spans
from genobeam.dataset import coordinates, layout
from genobeam.errors import InputError, counted
from genobeam.inputs.files import InputFile
from genobeam.inputs.genome import Genome
from genobeam.jobs.job import rows_of
from genobeam.jobs.plan import Plan
from genobeam.jobs.source import Shard
from genobeam.jobs.targets import float32_warning
from genobeam.records.encodings import reverse_complement
from genobeam.records.schema import Schema, StoredFeature
from genobeam.storage import cache
from genobeam.windows.groups import run_starts
from genobeam.windows.split_map import SplitMap
from genobeam.windows.windows import Windows


class WritePlanner(Planner[WriteConfig]):
    def __init__(self, config: WriteConfig, facts: Facts, waiting: list[parts.Part]) -> None:
        super().__init__(config, Notes())
        if not waiting:
            raise InputError(f"WriteDataset was given no records for {config.out}.")
        for part in waiting:
            check_alike(waiting[0].features, part.features)
        self._facts, self._parts = facts, waiting

    @cached_property
    def _index(self) -> Columns:
        indexes = [cast(Columns, part.index.load()) for part in self._parts]
        for number, index in enumerate(indexes):
            index["part"] = np.full(len(index["size"]), number)
        return coordinates.concatenate(indexes)

    def _identify_inputs(self) -> dict[str, InputFile]:
        fasta = self._facts.fasta
        return ({"fasta": fasta} if fasta else {}) | self._facts.inputs

    def _decide(self) -> dict[str, str]:
        """The user's steps cannot be fingerprinted, so what they gave is."""
        index = self._index
        order = np.lexsort([index["split"], index["digest"]])
        records = xxhash.xxh3_128_hexdigest(index["digest"][order].tobytes())
        declared = {name: f.model_dump() for name, f in self._parts[0].features.items()}
        content = cache.key(records, index["split"][order].tolist(), declared)
        return {"the hash of the records": content[:16]}

    def plan(self) -> Plan:
        config, facts, index = self.config, self._facts, self._index
        windows = parts.ordered(index, facts.contigs, config.seed)
        if set(windows.split_names) == set(chain(*facts.folds.values())):
            windows = replace(windows, folds=facts.folds)
        with tempfile.TemporaryDirectory(prefix="genobeam-") as folder:
            searches = config.homology != "off" and len(windows.split_names) > 1
            genome = self._as_genome(windows, folder) if searches else None
            separated = LeakPlanner(config, genome, self.notes).separate(windows, config.crop)
        windows, leaks, near_copies, side_files = separated
        rows, lengths = windows.columns(), windows.end - windows.start
        length = int(lengths[0]) if (lengths == lengths[0]).all() else None
        if length is None:
            rows["length"] = lengths
        schema = self._schema(length)
        if count := int(index["is_widened"][windows.origin].sum()):
            schema = schema.widened("target")
            self.notes.warn(float32_warning([f"the bins of {counted(count, 'window')}"]))
        source = self._source(schema, windows.origin)
        side_files[layout.DROPPED] = windows.drops.table
        regions = None
        if facts.contigs.keys() >= set(windows.contigs.names):
            used = SplitMap.empty(windows.contigs).with_windows(windows)
            regions = used.covering(int(lengths.mean())).columns()
        if schema.target and (text := facts.targets_text):
            side_files[layout.TARGETS] = lambda: [text]
        return self._finish(
            schema,
            rows,
            source,
            side_files,
            [(1, [bytes(1 << 16)])],  # the parts are no smaller, and have found room
            windows.drops.columns(),
            regions,
            splits=windows.counts(),
            folds=windows.folds,
            classes=facts.classes if schema.label else {},
            tracks=facts.tracks if schema.target else [],
            transform=facts.transform if schema.target else None,
            contigs=windows.contig_lengths() if facts.contigs else {},
            dropped=windows.drops.counts(),
            leakage=leaks,
            homology=near_copies,
        )

    def _source(self, schema: Schema, records: Ints) -> PartsSource:
        """The source of these records of the index, in this order."""
        places = ("part", "offset", "size", "digest", "is_widened")
        return PartsSource(
            [part.index.path for part in self._parts],
            schema.model_copy(update={"record": "Example", "features": self._parts[0].features}),
            {name: self._index[name][records] for name in places},
        )

    def _as_genome(self, windows: Windows, folder: str) -> Genome:
        """Writes the records' own letters at their places in a sparse file, to be searched.

        A user's step may have changed the letters, and no step need have read a FASTA.
        """
        index, contigs, path = self._index, windows.contigs, os.path.join(folder, "letters")
        lengths = index["end"] - index["start"]
        schema = self._schema(int(lengths[0]) if (lengths == lengths[0]).all() else None)
        source = self._source(schema, np.arange(len(lengths)))
        rows = {"place": np.argsort(windows.origin), "length": lengths}
        starts, ends = windows.on_axis()
        skipped = np.maximum(-windows.start, 0)
        with open(path, "wb") as file:
            file.truncate(int(contigs.offsets[-1] + contigs.lengths[-1]) + 1)
            for first, last in pairwise([*run_starts(index["part"]).tolist(), len(lengths)]):
                shard = Shard("", 0, first, last - first)
                for batch in source.batches(shard, rows_of(rows, shard)):
                    sequences = schema.codec.letters_of_all(batch["sequence"], batch["length"])
                    for at, letters in zip(batch["place"], sequences, strict=True):
                        forward = reverse_complement(letters) if windows.minus[at] else letters
                        file.seek(starts[at])
                        file.write(forward[skipped[at] :][: ends[at] - starts[at]])
        whole = Spans.union(contigs.offsets, contigs.offsets + contigs.lengths)
        unknown = whole.without(Spans.union(starts, ends))
        return Genome(contigs, unknown, 0, path, path, contigs.offsets, contigs.lengths + 1)

    def _schema(self, length: int | None) -> Schema:
        config, encoding, given = self.config, self._facts.encoding, self._parts[0].features
        if length is None and (config.crop or config.bin or "alt_sequence" in given):
            raise InputError("Windows of different lengths cannot have a crop, bins or variants.")
        features = {}
        for name in sorted(given, key=lambda name: (name != "sequence", name)):
            features[name] = feature = given[name]
            if feature.role == "sequence":
                features[name] = StoredFeature.of_sequence(encoding, length)
            elif feature.per == "base":
                features[name] = feature.model_copy(update={"shape": (length, *feature.shape[1:])})
        if length is None:
            features["length"] = StoredFeature(type="int64", dtype="int64")
        return Schema(
            record="Example" if length else "SequenceExample",
            length=length,
            crop=config.crop,
            bin=config.bin,
            encoding=encoding,
            features=features,
        )
