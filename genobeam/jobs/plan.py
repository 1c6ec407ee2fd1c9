"""A job, which is a command's options and inputs, and its plan, which decides every record.

Each command has a function `resolve`, which makes its `Job`, and a function `plan`, which turns
that into a `Plan`. Resolving is cheap, since it is all that a rerun does to find that its dataset
is up to date.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast, get_args

import numpy as np

from genobeam import limits, tsv
from genobeam.arrays import Array, Coded, Columns, Ints, coded, numbered
from genobeam.dataset import layout, versions
from genobeam.dataset.containers import CONTAINERS, container_of
from genobeam.dataset.manifest import Identity, InputInfo, Manifest, library_versions
from genobeam.dataset.output import Output
from genobeam.dataset.plan_file import PlanTables
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, Notes, quote, sized, some
from genobeam.inputs.files import InputFile, identify
from genobeam.jobs.source import Sample, Shard, Source
from genobeam.options.groups import DEFAULT_FORMAT, JobOptions
from genobeam.options.kinds import Options
from genobeam.records import batches, serializing
from genobeam.records.batches import Features
from genobeam.records.compression import Compression
from genobeam.records.deflating import compress
from genobeam.records.schema import Schema
from genobeam.windows import split_map
from genobeam.windows.homology import audit

if TYPE_CHECKING:
    from genobeam.jobs.derived import Originals


C = TypeVar("C", bound=JobOptions, covariant=True)
SideFiles = dict[str, Callable[[], Iterable[bytes]]]
"""For each file's name, a function that gives its content."""

_SHARD_BYTES = (32 << 20, 256 << 20)
_SHARDS_WANTED = 32
_BED_BATCH = 100_000
_SAMPLED_CELLS = 100_000
_BREAKS_BED = re.compile(r'^["#]|\s|^$')


@dataclass(frozen=True, eq=False)
class Job(Generic[C]):
    """All that shapes a dataset. A command adds fields for what it recognised in its inputs."""

    config: C
    inputs: dict[str, InputFile]
    """Every file whose content bears on the dataset, by its role. The file that an option names
    has the option's name as its role."""
    decisions: dict[str, str] = field(default_factory=dict, kw_only=True)
    """What else shapes the records, under keys such as `tracks` and `model.weights`."""

    @cached_property
    def identity(self) -> Identity:
        """The job's fingerprint, and all that went into it."""
        inputs = {
            role: InputInfo(path=file.path, size=file.size, hash=file.digest)
            for role, file in self.inputs.items()
        }
        return Identity.of(self.config.command, self.config.resolved(), inputs, self.decisions)

    @property
    def named_inputs(self) -> dict[str, InputFile]:
        """The inputs that an option names itself, as against those that such a file lists."""
        return {
            name: self.inputs[name] for name in self.config.named("input") if name in self.inputs
        }

    @property
    def fingerprint(self) -> str:
        """The hash of the job, by which a finished dataset is known to be up to date."""
        return self.identity.fingerprint

    def tell_of_finished(self, manifest: Manifest, notes: Notes) -> None:
        """Says which options have no effect, now that the job's dataset is found to be finished."""


def identify_inputs(config: Options, **instead: str | None) -> dict[str, InputFile]:
    """Identifies the file that each option names.

    For an option that does not simply name a file, `instead` gives the file that stands for it, or
    None if the caller identifies its files.
    """
    paths = {name: getattr(config, name) for name in config.named("input")} | instead
    encoding = getattr(config, "text_encoding", None)
    return {
        name: replace(identify(path), encoding=encoding)
        for name, path in paths.items()
        if path is not None
    }


def previous_version(
    config: JobOptions, find: Callable[[str], str | None] = versions.newest
) -> StoredDataset | None:
    """Opens a job's predecessor in a series. It shapes the plan, and not the fingerprint."""
    folder = find(config.out) if config.out else None
    return StoredDataset.open(folder) if folder else None


@dataclass(frozen=True)
class Plan:
    """Every record and shard of a dataset, and the source that will make the records."""

    manifest: Manifest
    """All but what only writing can tell."""
    rows: Columns
    """The features known in advance, in record order."""
    source: Source
    inputs: list[InputFile]
    side_files: SideFiles
    shards: list[Shard]
    record_bytes: Array
    """The estimated size of each record, serialized."""
    stored_bytes: Array
    """The same on disk."""

    def estimated_bytes(self, shards: Iterable[Shard] | None = None) -> int:
        """Estimates the size on disk of some shards, or of all."""
        spans = ((s.first, s.first + s.count) for s in (self.shards if shards is None else shards))
        return int(sum(self.stored_bytes[a:b].sum() for a, b in spans))

    @property
    def file_names(self) -> set[str]:
        """The names of the finished dataset's files, but for its report."""
        shards = {name for shard in self.shards for name in shard.files}
        later = {*self.source.later_files, layout.MANIFEST, layout.STATISTICS}
        return shards | self.side_files.keys() | later

    def scheduled(
        self, workers: int, output: Output | None = None, in_output: bool = False
    ) -> Self:
        """Returns the plan with tasks for whatever its source has left to prepare.

        Args:
            workers: How many will share the tasks.
            output: The output that this run has claimed. Without it, nothing is written.
            in_output: The tasks write in its work folder, which every worker can reach.
        """
        prepared = [each.scheduled(workers, output, in_output) for each in self.source.prepared]
        return replace(self, source=self.source.with_prepared(prepared))


def new_manifest(
    job: Job[JobOptions],
    schema: Schema,
    previous: StoredDataset | None,
    notes: Notes,
    **fields: Any,
) -> Manifest:
    """Returns the manifest of a job's dataset, with the warnings so far and these other fields."""
    check_record_size(schema.features)
    container = CONTAINERS[getattr(job.config, "format", DEFAULT_FORMAT)]
    compression = fields.pop("compression", job.config.compression)
    if compression not in container.compressions:
        compression = container.compressions[0]
    return Manifest(
        **dict(job.identity),
        record_schema=schema,
        arguments=job.config.arguments(),
        readings=notes.readings,
        warnings=list(notes.warnings),
        warning_codes=list(notes.warnings.values()),
        predecessor=previous.manifest.fingerprint if previous else None,
        versions=library_versions(),
        container=container.name,
        compression=compression,
        **fields,
    )


def make_plan(
    job: Job[JobOptions],
    manifest: Manifest,
    tables: PlanTables,
    source: Source,
    side_files: SideFiles,
    samples: list[Sample],
) -> Plan:
    """Cuts a job's records into shards, and adds the side files that every dataset has."""
    rows, level, fixed = tables.rows, job.config.compression_level, job.config.records_per_shard
    record_bytes, stored_bytes = _record_sizes(manifest, rows, samples, level)
    files = side_files | {layout.PLAN: lambda: tables.dump(plan.file_names)}
    if tables.near_copies:
        files[audit.TABLE] = partial(audit.table_text, tables.near_copies)
    if tables.regions:
        files[layout.SPLITS] = partial(split_map.bed, tables.regions)
    if source.originals and (genomes := source.originals.dataset.manifest.genomes):
        counts = _by_genome(list(genomes), rows["genome"], manifest.splits)
        manifest = manifest.model_copy(update={"genomes": counts})
    if "chrom" in rows:
        chroms = manifest.contig_names(rows)
        manifest = _with_contigs_checked(manifest, chroms)
        files[layout.SEQUENCES] = partial(_sequences_bed, rows | {"chrom": chroms}, manifest)
    container = container_of(manifest)
    container.check()
    fitting = max(int(_shard_bytes(record_bytes) // record_bytes.max()), 1)
    if size := container.shard_records(fixed, fitting):
        manifest, fixed = manifest.model_copy(update={"shard_records": size}), size
        container = container_of(manifest)
    shards = list(_shards(manifest, record_bytes, fixed, source.originals))
    files |= {name: partial(iter, [content]) for name, content in container.side_files().items()}
    inputs = list(job.inputs.values())
    plan: Plan = Plan(manifest, rows, source, inputs, files, shards, record_bytes, stored_bytes)
    return plan


def _by_genome(genomes: list[str], own: Array, splits: dict[str, int]) -> dict[str, dict[str, int]]:
    """Counts each genome's records in each split, given every record's `own` genome."""
    counts = {genome: dict.fromkeys(splits, 0) for genome in genomes}
    for split, (first, last) in zip(
        splits, pairwise([0, *accumulate(splits.values())]), strict=True
    ):
        names, which = numbered(own[first:last])
        for name, count in zip(names, np.bincount(which).tolist(), strict=True):
            counts[name][split] = count
    return counts


def _shards(
    manifest: Manifest, sizes: Array, fixed: int | None, originals: "Originals | None"
) -> Iterator[Shard]:
    """Cuts shards of `fixed` records, or else of equal size and enough to keep all cores busy.

    A shard can only be read from its start, so new shards start where the originals' do. They are
    cut further only if the records grow much larger.
    """
    container, budget, first = container_of(manifest), _shard_bytes(sizes), 0
    cuts = originals.shard_starts() if originals else []
    by_bytes = originals is None or originals.swell_in(manifest.record_schema)
    for split, count in manifest.splits.items():
        edges = {0, *(cut - first for cut in cuts if first < cut < first + count)}
        if fixed is not None:
            edges = set(range(0, count, fixed))
        elif by_bytes:
            ends = np.cumsum(sizes[first : first + count])
            shards = math.ceil(ends[-1] / budget)
            evenly = np.arange(1, shards) * ends[-1] / shards
            edges.update((np.searchsorted(ends, evenly) + 1).tolist())
        for number, (start, end) in enumerate(pairwise(sorted(edges | {count}))):
            files = container.shard_files(split, number)
            yield Shard(split, number, first + start, end - start, files)
        first += count


def _shard_bytes(sizes: Array) -> float:
    """Returns the bytes to aim for in a shard, before compression."""
    return float(np.clip(sizes.sum() / _SHARDS_WANTED, *_SHARD_BYTES))


def _record_sizes(
    manifest: Manifest, rows: Columns, samples: list[Sample], level: int | None
) -> tuple[Array, Array]:
    """Estimates each record's size, serialized and on disk. Planned columns are sampled."""
    schema, count = manifest.record_schema, sum(manifest.splits.values())
    planned = {name: f for name, f in schema.features.items() if name in rows}
    rest = {name: f for name, f in schema.features.items() if name not in planned}
    lengths = rows.get("length", np.zeros(1, np.int64))
    others = schema.model_copy(update={"features": rest}).record_bytes(lengths)
    stored = (others * _stored_share(samples, manifest, level)).astype(np.float32)
    own, share = np.zeros(count, np.int32), 0.0
    if planned:
        for column in (column for column in rows.values() if column.dtype.kind == "T"):
            own += _text_lengths(column)
        cells = sum(column[:1].size for column in rows.values())
        chosen = np.linspace(0, count - 1, min(count, _SAMPLED_CELLS // cells + 1, 200), dtype=int)
        examples = serializing.lay_out(batches.take(rows, chosen), planned).data
        own += int(len(examples) - own[chosen].sum()) // len(chosen)
        share = _stored_share([(1, [examples.tobytes()])], manifest, level)
    return own + others, stored + np.multiply(own, share, dtype=np.float32)


def _text_lengths(texts: Array) -> Array:
    if isinstance(texts, Coded):
        return np.asarray(_text_lengths(texts.texts)[texts.codes])
    return np.strings.str_len(texts).astype(np.int32)


def _with_contigs_checked(manifest: Manifest, chroms: Array) -> Manifest:
    """Refuses or warns of odd contig names, which sequences.bed must hold as they are."""
    known = manifest.contigs or (chroms.texts if isinstance(chroms, Coded) else chroms).tolist()
    if tsv.are_plain(known):
        return manifest
    odd = [name for name in known if _BREAKS_BED.search(name) or tsv.is_formula(name)]
    odd = sorted(set(odd).intersection(numbered(chroms)[0])) if odd else []
    broken = [quote(name) for name in odd if _BREAKS_BED.search(name)]
    if broken and "source" not in manifest.inputs:  # a stored dataset has no way out
        raise InputError(
            f"{layout.SEQUENCES} cannot hold a contig whose name starts with # or a double "
            f"quote, or has white space: {some(broken)}. Rename such contigs, or leave them "
            "out with --exclude-contigs."
        )
    if not (formulas := [quote(name) for name in odd if tsv.is_formula(name)]):
        return manifest
    warning = (
        f"{layout.SEQUENCES} names contigs that a spreadsheet would run as formulas: "
        f"{some(formulas)}. Import it as text."
    )
    return manifest.with_warnings(manifest.coded_warnings | {warning: "formula-text"})


def check_record_size(features: Features) -> None:
    """Refuses records that are too large to be read."""
    if (size := sum(feature.size for feature in features.values())) > limits.RECORD_BYTES:
        raise InputError(
            f"One record would take {sized(size)}, over the limit of 1 GiB. Use fewer tracks or "
            "outputs, a larger --bin or --crop, or a shorter --length."
        )


def _stored_share(samples: list[Sample], manifest: Manifest, level: int | None) -> float:
    """Estimates the size on disk over the serialized size."""
    is_known = manifest.compression in get_args(Compression)  # any other gives much the same size
    kind = cast(Compression, manifest.compression if is_known else "zlib")
    shares = [
        sum(map(len, compress(pieces, kind, level))) / sum(map(len, pieces))
        for _, pieces in samples
    ]
    return float(np.average(shares, weights=[weight for weight, _ in samples]))


def _sequences_bed(rows: Columns, manifest: Manifest) -> Iterator[bytes]:
    """Gives the content of sequences.bed: the labelled spans, in record order."""
    first, crop = 0, manifest.record_schema.crop
    for split, count in manifest.splits.items():
        for at in range(first, first + count, _BED_BATCH):
            part = slice(at, min(at + _BED_BATCH, first + count))
            spans = (rows["chrom"][part], rows["start"][part] + crop, rows["end"][part] - crop)
            yield tsv.lines(*spans, coded([split], np.zeros(len(spans[0]), np.uint8)))
        first += count


def spread(count: int, most: int) -> Ints:
    """Returns up to `most` evenly spaced numbers below `count`."""
    return np.unique(np.arange(most) * count // most)
