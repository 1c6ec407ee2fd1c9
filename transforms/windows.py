"""The steps that plan windows, read their bases, add their tracks and encode them."""

import copy
import functools
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam.pvalue import AsSingleton, TaggedOutput
from apache_beam.typehints import with_input_types, with_output_types

from genobeam import storage
from genobeam.arrays import TEXT
from genobeam.errors import InputError, Notes, quote, some
from genobeam.inputs import genome
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile, changes_blamed, identify
from genobeam.inputs.genome_set import GenomeSet, identify_fasta, refuse_for_many
from genobeam.jobs import build
from genobeam.jobs.choose_windows import select_windows
from genobeam.jobs.elements import (
    ALLELES,
    PLAN_ROW,
    SEQUENCES,
    WindowBinner,
    WindowMetadata,
    contig_of,
    encode_one,
    letters_of,
)
from genobeam.jobs.targets import make_grid, resolve_targets
from genobeam.options.build import BuildConfig
from genobeam.options.groups import BinOptions, FormatOptions
from genobeam.records import batches
from genobeam.records.encodings import ENCODINGS
from genobeam.records.feature import place_of
from genobeam.storage import cache
from genobeam.transforms.batching import InBatches
from genobeam.transforms.stages import count
from genobeam.windows.split_map import other_length

_Path = str | os.PathLike[str]
Window = dict[str, Any]
"""The element of the per-window transforms: feature values by name."""


class HasMetadata(beam.PTransform):
    """A transform that later ones can ask about its output."""

    metadata: dict[str, Any]
    """Fields of `WindowMetadata`."""


def metadata_of(collection: Any) -> WindowMetadata:
    """Returns what the transforms before a collection have said of its windows."""

    @functools.cache
    def after(step: Any) -> WindowMetadata:
        branches = [after(given.producer) for given in step.inputs if given.producer is not None]
        known = [branch for branch in branches if branch != WindowMetadata()]
        found = functools.reduce(_merged, known) if known else WindowMetadata()
        own = _enclosing(step, HasMetadata)
        return replace(found, **own.transform.metadata) if own else found

    return after(collection.producer)


def _merged(one: WindowMetadata, other: WindowMetadata) -> WindowMetadata:
    """Merges the metadata of two collections. Unplanned windows may join planned ones."""
    merged, other = (replace(a, plan=a.plan or b.plan) for a, b in ((one, other), (other, one)))
    for name, value in vars(merged).items():
        if value != getattr(other, name):
            raise InputError(f"Windows that differ in their {name} cannot go into one dataset.")
    return merged


def _enclosing(step: Any, kind: type) -> Any:
    """Returns the applied transform of this kind that a step of the graph is part of, or None."""
    while step is not None and not isinstance(step.transform, kind):
        step = step.parent
    return step


_NOT_OF_WINDOWS = (
    *FormatOptions.model_fields,
    "encoding",
    "features",
    "store_unmappable",
    "sequences",
)
_CHUNK_BASES = 16 << 20
_CHUNK_WINDOWS = 10_000


@with_input_types(beam.pvalue.PBegin)
@with_output_types(Window)
class PlanWindows(HasMetadata):
    """Gives the windows that `genobeam build` would store, with their labels and splits.

    Each is a dict with `chrom`, `start`, `end`, `strand`, `split`, any of its row's `name`, `label`
    and the like, and `plan_row`, from which `WriteDataset` knows its place in the dataset. They
    come in the genome's order, so shuffle them for a sink of your own.

    Args:
        fasta: The genome, or several as `--fasta` takes them.
        options: Those of `build` for windows, labels and splits. With `targets` and `bin`, it
            leaves out the contigs that no track has, as `build` does.

    Example:
        >>> pipeline | PlanWindows("genome.fa", length=1024, test="chr2") | ReadWindows("genome.fa")
    """

    def __init__(self, fasta: _Path | Sequence[_Path], **options: Any) -> None:
        super().__init__()
        if refused := [name for name in options if name in _NOT_OF_WINDOWS]:
            raise InputError(
                f"PlanWindows takes the options for windows, labels and splits, and not "
                f"{quote(refused[0])}."
            )
        config, self._notes = BuildConfig(fasta=fasta, **options), Notes()
        self._job = job = build.resolve(config, self._notes)
        self._notes.log()
        self.metadata = {
            "plan": job,
            "fasta": job.inputs["fasta"],
            "aliases": job.inputs.get("aliases"),
            "bin": job.bin if config.unmappable else None,
        }

    def expand(self, start: Any) -> Any:
        self._outputs = (
            start
            | "Start" >> beam.Create([None])
            | "Plan"
            >> beam.FlatMap(_plan, self._job, self._notes).with_outputs(
                "features", "selection", main="chunks"
            )
        )
        return (
            self._outputs.chunks  # the columns of many windows
            | beam.Reshuffle()
            | "Windows" >> beam.FlatMap(_windows_of)
        )


def planned_side_inputs(collection: Any) -> tuple[Any, Any]:
    """Returns two side inputs from the `PlanWindows` before a collection, or else two constants.

    The first has the windows' features. The second has their `Selection` and its notes.
    """
    steps, seen = [collection.producer], set()
    while steps:
        if planner := _enclosing(step := steps.pop(), PlanWindows):
            outputs = planner.transform._outputs
            return AsSingleton(outputs.features), AsSingleton(outputs.selection)
        if step is not None and step not in seen:
            seen.add(step)
            steps += [given.producer for given in step.inputs]
    return {}, (None, Notes())


def _plan(_: None, job: build.BuildJob, earlier: Notes) -> Iterator[Any]:
    notes = copy.deepcopy(earlier)
    try:
        with cache.in_use(), changes_blamed(job.inputs.values()):
            selection = select_windows(job, *build.open_inputs(job, notes), None, notes)
    finally:
        notes.log()
    windows, rows = selection.windows, selection.windows.columns()
    count("windows_planned", len(windows))
    yield TaggedOutput("features", build.column_features(rows))
    unlabelled = replace(selection, windows=replace(windows, features={}))
    yield TaggedOutput("selection", (unlabelled, notes))
    rows["split"] = np.array(windows.split_names, TEXT)[windows.split]
    rows[PLAN_ROW] = np.arange(len(windows))
    step = int(np.clip(_CHUNK_BASES // np.mean(windows.end - windows.start), 1, _CHUNK_WINDOWS))
    order = np.lexsort((windows.start, windows.contig))  # neighbours share the blocks of a track
    for at in range(0, len(windows), step):
        yield {name: np.asarray(column[order[at : at + step]]) for name, column in rows.items()}


def _windows_of(chunk: Any) -> Iterator[Window]:
    return batches.rows({n: c.tolist() if c.ndim == 1 else c for n, c in chunk.items()})


def _length(window: Window) -> int:
    return int(window["end"]) - int(window["start"])


@with_input_types(Mapping[str, Any])
@with_output_types(Window)
class ReadWindows(HasMetadata):
    """Adds `sequence`, as bytes of letters, to dicts with `chrom`, `start` and `end`.

    Coordinates are 0-based with the end excluded. Bases outside the contig are N. A window whose
    `strand` is `-` is reverse-complemented; one with no `strand` gets `+`. The variants of
    `PlanWindows` also get `alt_sequence`.

    Args:
        fasta: The genome, or several as `--fasta` takes them. Each dict then needs `genome`.
        aliases: A file of other names for its contigs, as `--aliases` takes.

    Example:
        >>> beam.Create([{"chrom": "chr1", "start": 0, "end": 1024}]) | ReadWindows("genome.fa")
    """

    def __init__(self, fasta: _Path | Sequence[_Path], *, aliases: _Path | None = None) -> None:
        super().__init__()
        notes, paths = Notes(), [fasta] if isinstance(fasta, str | os.PathLike) else fasta
        self._fasta = identify_fasta(list(map(storage.absolute, paths)), notes)
        names = identify(storage.absolute(aliases)) if aliases else None
        self._contigs = contigs = genome.open_genome(self._fasta, notes, names).contigs
        notes.log()
        lengths = dict(zip(contigs.names, contigs.lengths.tolist(), strict=True))
        self.metadata = {"fasta": self._fasta, "contigs": lengths}
        if names:
            self.metadata["aliases"] = names

    def expand(self, windows: Any) -> Any:
        plan = metadata_of(windows).plan
        are_variants = plan is not None and plan.config.variants is not None
        if plan and plan.inputs["fasta"].digest != self._fasta.digest:
            self._check_fits(plan.inputs["fasta"], are_variants)
        read = functools.partial(_read, self._fasta, are_variants)
        placed = windows | "Place" >> beam.Map(_placed, self._fasta, self._contigs)
        return placed | "Read" >> beam.ParDo(InBatches(read, _length, batches.BATCH_BYTES))

    def _check_fits(self, planned: InputFile, are_variants: bool) -> None:
        """Refuses windows that were planned on a FASTA with other places or alleles."""
        contigs = genome.open_genome(planned, Notes(), None).contigs
        clash = other_length(self.metadata["contigs"], contigs)
        if clash or are_variants:
            reason = clash or "each REF is checked only against the first"
            raise InputError(
                f"PlanWindows has {planned.path}, and ReadWindows has {self._fasta.path}, but "
                f"{reason}. Give both the same."
            )


def _placed(window: Any, fasta: InputFile, contigs: Contigs) -> Window:
    if absent := [name for name in ("chrom", "start", "end") if window.get(name) is None]:
        raise InputError(f"ReadWindows was given no value for {absent[0]} in {quote(window, 200)}.")
    start, end = _position(window, "start"), _position(window, "end")
    contig, strand = contigs.find(contig_of(window, fasta)), window.get("strand", "+")
    if contig is None:
        raise InputError(f"{fasta.path} has no contig {quote(contig_of(window, fasta))}.")
    chrom = contigs.own_names[contig]
    if not max(start, 0) < min(end, contigs.lengths[contig]) or strand not in ("+", "-", "."):
        raise InputError(f"{chrom}:{start}-{end} on strand {quote(strand)} is not in {fasta.path}.")
    where = {"chrom": chrom, "start": start, "end": end, "strand": "-" if strand == "-" else "+"}
    return {**window, **where}


def _read(fasta: InputFile, are_variants: bool, windows: list[Window]) -> Iterator[Window]:
    count("windows_read", len(windows))
    for has_alleles, run in groupby(windows, lambda w: are_variants and w.keys() >= ALLELES):
        alike = list(run)
        yield from map(operator.or_, alike, batches.rows(letters_of(fasta, alike, has_alleles)))


def _position(window: Any, name: str) -> int:
    with suppress(TypeError, ValueError, OverflowError):
        if (position := int(window[name])) == float(window[name]):
            return position
    raise InputError(f"The {name} of {place_of(window)} is not a whole number.")


@with_input_types(Mapping[str, Any])
@with_output_types(Window)
class OneHotEncode(HasMetadata):
    """Replaces the letters of `sequence` with an array in one of the stored encodings.

    Args:
        encoding: As `--encoding` takes it.

    Example:
        >>> windows | ReadWindows("genome.fa") | OneHotEncode("index")
    """

    def __init__(self, encoding: str = "uint8") -> None:
        super().__init__()
        if encoding not in ENCODINGS:
            raise InputError(f"The encoding {quote(encoding)} is not one of {some([*ENCODINGS])}.")
        self.metadata = {"encoding": encoding}

    def expand(self, windows: Any) -> Any:
        return windows | beam.Map(_encode, self.metadata["encoding"], metadata_of(windows).encoding)


def _encode(window: Any, encoding: str, earlier: str) -> Window:
    """Encodes a window's sequences, which are letters or arrays in the earlier encoding."""
    count("windows_encoded")
    letters = {name: window[name] for name in SEQUENCES if name in window}
    for name, stored in letters.items():
        if not isinstance(stored, bytes | str):
            length, codec = int(window["end"] - window["start"]), ENCODINGS[earlier]
            typed = np.asarray(stored).astype(codec.dtype, order="C")
            is_same = typed.shape == codec.shape(length) and np.array_equal(typed, stored)
            if not (is_same and codec.is_legal(typed, length)):
                raise InputError(
                    f"The {name} of {place_of(window)} is neither letters nor {earlier}."
                )
            letters[name] = codec.text(typed, length)
    return {**window, **encode_one(letters, ENCODINGS[encoding])}


_OPTIONS = sorted({"fasta", *BinOptions.model_fields} - {"targets", "bin", "crop", "skip_bad_rows"})
_BATCH_BYTES = 256 << 20


@with_input_types(Mapping[str, Any])
@with_output_types(Window)
class AddTargets(HasMetadata):
    """Adds `target`, the (bins, tracks) that `genobeam build` would store.

    A table with a column `output` gives a `target/NAME` for each output instead. Each is float16,
    or float32 in a window that float16 cannot hold. `WriteDataset` then makes it float32 in the
    whole dataset. For `ToExample`, which needs one type, give `target_dtype`.

    Args:
        targets: A targets table, a folder of tracks, a pattern, or one or several tracks.
        bin: Bin width in base pairs, for the tracks whose rows give none.
        crop: The unlabelled bases at each end of a window.
        options: Those of `build` that bear on values, such as `transform` and `blacklist`. `fasta`
            is needed only where no `ReadWindows` comes earlier in the pipeline.

    Example:
        >>> windows | ReadWindows("genome.fa") | AddTargets("targets.txt", bin=32, crop=64)
    """

    def __init__(
        self, targets: _Path | Sequence[_Path], bin: int = 128, crop: int = 0, **options: Any
    ) -> None:
        super().__init__()
        if unknown := sorted(options.keys() - _OPTIONS):
            raise InputError(f"AddTargets takes {some(_OPTIONS, 20)}, not {quote(unknown[0])}.")
        self._fasta = options.pop("fasta", None)
        self._config = BinOptions(targets=targets, bin=bin, crop=crop, **options)

    def expand(self, windows: Any) -> Any:
        if _has_targets(windows):
            raise InputError(
                "A second AddTargets would discard the tracks of the first. Give all the tracks "
                "to one AddTargets, as a list or in one table."
            )
        config, earlier, notes = self._config, metadata_of(windows), Notes()
        if earlier.plan:
            _check_agrees(earlier.plan.config, config)
        fasta = (
            identify_fasta(storage.absolute(self._fasta), notes) if self._fasta else earlier.fasta
        )
        if fasta is None:
            raise InputError("AddTargets needs ReadWindows before it, or fasta=.")
        if isinstance(fasta, GenomeSet):
            refuse_for_many(config)
        aliases = identify(config.aliases) if config.aliases else earlier.aliases
        contigs = genome.open_genome(fasta, notes, aliases).contigs
        tracks = resolve_targets(config, config.transform, notes)
        tracks.check(False, notes)
        tracks.check_bin_is_used(config)
        tracks = tracks.measured(contigs)
        grid = make_grid(config, contigs, 1, config.bin, notes)
        notes.log()
        self.metadata = {
            "crop": config.crop,
            "bin": tracks.dataset_bin(config.bin),
            "tracks": list(tracks.table.tracks),
            "transform": config.transform,
            "targets_text": tracks.table.text(),
            "inputs": tracks.inputs,
            "features": earlier.features | tracks.features(config.bin, None, config.crop),
        }
        binners = {}
        for name, own in tracks.by_feature().items():
            bins = replace(grid, width=own.dataset_bin(config.bin))
            binners[name] = WindowBinner(bins, own.rules, own.tracks, config.crop)
        bytes_a_base = 1 + sum(4 * len(each.tracks) / each.grid.width for each in binners.values())
        add = InBatches(functools.partial(_add, binners), _length, _BATCH_BYTES / bytes_a_base)
        return windows | "Bin" >> beam.ParDo(add)


def _check_agrees(planned: BuildConfig, config: BinOptions) -> None:
    """Refuses another crop, and any option for values that only `PlanWindows` was given."""
    names = {*BinOptions.model_fields} - {"targets", "aliases", "text_encoding", "skip_bad_rows"}
    for name in ["crop", *filter(planned.is_set, sorted(names) if planned.targets else ())]:
        if getattr(planned, name) != getattr(config, name):
            raise InputError(
                f"PlanWindows has {name}={getattr(planned, name)}, and AddTargets has "
                f"{name}={getattr(config, name)}. Give both the same."
            )


def _has_targets(windows: Any) -> bool:
    """Says whether they come from `AddTargets`, with no step between to rename its `target`."""
    if (step := _enclosing(windows.producer, HasMetadata)) is None:
        return False
    return isinstance(step.transform, AddTargets) or any(map(_has_targets, step.inputs))


def _add(binners: dict[str, WindowBinner], windows: list[Window]) -> Iterator[Window]:
    for name in binners:
        if taken := [window for window in windows if name in window]:
            raise InputError(
                f"AddTargets would discard the {name} that {place_of(taken[0])} already has. "
                "Rename or remove that first."
            )
    count("windows_binned", len(windows))
    binned = {name: binner.targets(windows) for name, binner in binners.items()}
    return map(operator.or_, map(dict, windows), batches.rows(binned))
