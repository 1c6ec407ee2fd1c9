"""The steps that read a window's bases, add its tracks and encode it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam.typehints import with_input_types, with_output_types

from genobeam import storage
from genobeam.errors import InputError, Notes, quote, some
from genobeam.inputs import genome
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile, identify
from genobeam.jobs import genome_source
from genobeam.jobs.elements import WindowMetadata
from genobeam.jobs.targets import WindowBinner
from genobeam.jobs.track_plan import TrackPlanner, make_grid
from genobeam.options.build import BuildConfig
from genobeam.records.encodings import ENCODINGS
from genobeam.records.feature import place_of
from genobeam.records.schema import StoredFeature
from genobeam.transforms.stages import count

Window = dict[str, Any]
"""The element of the per-window transforms: feature values by name."""


class HasMetadata(beam.PTransform):
    """A transform that later ones can ask about its output."""

    facts: dict[str, Any]
    """Fields of `WindowMetadata`."""


def metadata_of(collection: Any) -> WindowMetadata:
    known: dict[Any, WindowMetadata] = {}

    def after(step: Any) -> WindowMetadata:
        if step in known:
            return known[step]
        branches = [after(given.producer) for given in step.inputs if given.producer is not None]
        found = branches[0] if branches else WindowMetadata()
        for name in (field.name for field in fields(WindowMetadata)):
            if any(getattr(other, name) != getattr(found, name) for other in branches[1:]):
                found = _merged(found, branches, name)
        holder = step
        while holder is not None and not isinstance(holder.transform, HasMetadata):
            holder = holder.parent
        known[step] = replace(found, **holder.transform.facts) if holder else found
        return known[step]

    return after(collection.producer)


def _merged(found: WindowMetadata, branches: list[WindowMetadata], name: str) -> WindowMetadata:
    """A branch that none of genobeam's steps has touched, as in a join, has no say."""
    values = [getattr(branch, name) for branch in branches if branch != WindowMetadata()]
    if any(value != values[0] for value in values):
        raise InputError(f"Windows that differ in their {name} cannot go into one dataset.")
    return replace(found, **{name: values[0]})


@with_input_types(Mapping[str, Any])
@with_output_types(Window)
class ReadWindows(HasMetadata):
    """Adds `sequence`, as bytes of letters, to dicts with `chrom`, `start` and `end`.

    Coordinates are 0-based with the end excluded. Bases outside the contig are N. A window whose
    `strand` is `-` is reverse-complemented; one with no `strand` gets `+`.

    Args:
        fasta: The genome.
        aliases: A file of other names for its contigs, as `--aliases` takes.

    Example:
        >>> beam.Create([{"chrom": "chr1", "start": 0, "end": 1024}]) | ReadWindows("genome.fa")
    """

    def __init__(
        self, fasta: str | os.PathLike[str], *, aliases: str | os.PathLike[str] | None = None
    ) -> None:
        super().__init__()
        self._fasta = identify(storage.absolute(fasta))
        names = identify(storage.absolute(aliases)) if aliases else None
        notes = Notes()
        self._contigs = contigs = genome.open_genome(self._fasta, notes, names).contigs
        notes.log()
        lengths = dict(zip(contigs.names, contigs.lengths.tolist(), strict=True))
        self.facts = {"fasta": self._fasta, "aliases": names, "contigs": lengths}

    def expand(self, windows: Any) -> Any:
        return windows | beam.Map(_read, self._fasta, self._contigs)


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
        self.facts = {"encoding": encoding}

    def expand(self, windows: Any) -> Any:
        return windows | beam.Map(_encode, self.facts["encoding"], metadata_of(windows).encoding)


def _read(window: Any, fasta: InputFile, contigs: Contigs) -> Window:
    if absent := [name for name in ("chrom", "start", "end") if window.get(name) is None]:
        raise InputError(f"ReadWindows was given no value for {absent[0]} in {quote(window, 200)}.")
    start, end = _position(window, "start"), _position(window, "end")
    contig, strand = contigs.find(str(window["chrom"])), window.get("strand", "+")
    if contig is None:
        raise InputError(f"{fasta.path} has no contig {quote(window['chrom'])}.")
    chrom = contigs.names[contig]
    if not max(start, 0) < min(end, contigs.lengths[contig]) or strand not in ("+", "-", "."):
        raise InputError(f"{chrom}:{start}-{end} on strand {quote(strand)} is not in {fasta.path}.")
    where = {"chrom": chrom, "start": start, "end": end, "strand": "-" if strand == "-" else "+"}
    count("windows_read")
    return {**window, **where, "sequence": genome_source.read_one(genome.reader(fasta), where)}


def _position(window: Any, name: str) -> int:
    with suppress(TypeError, ValueError, OverflowError):
        if (position := int(window[name])) == float(window[name]):
            return position
    raise InputError(f"The {name} of {place_of(window)} is not a whole number.")


def _encode(window: Any, encoding: str, earlier: str) -> Window:
    """A sequence that is an array, and not letters, is in the earlier encoding."""
    count("windows_encoded")
    letters = {name: window[name] for name in genome_source.SEQUENCES if name in window}
    for name, stored in letters.items():
        if not isinstance(stored, bytes | str):
            length, codec = int(window["end"] - window["start"]), ENCODINGS[earlier]
            typed = np.asarray(stored).astype(codec.dtype, order="C")
            is_same = typed.shape == codec.shape(length) and np.array_equal(typed, stored)
            if not (is_same and codec.is_legal(typed, length)):
                raise InputError(
                    f"The {name} of {place_of(window)} is neither letters nor {earlier}."
                )
            letters[name] = codec.letters(typed, length)
    return {**window, **genome_source.encode_one(letters, ENCODINGS[encoding])}


_OPTIONS = (
    "fasta",
    "aliases",
    "text_encoding",
    "transform",
    "clip",
    "count",
    "cut_shift",
    "min_mapq",
    "target_dtype",
    "decimals",
    "interpolate",
    "bit_compatible",
    "blacklist",
    "unmappable",
    "unmappable_clip",
)
_Path = str | os.PathLike[str]
_BATCH_WINDOWS = 64


@with_input_types(Mapping[str, Any])
@with_output_types(Window)
class AddTargets(HasMetadata):
    """Adds `target`, the (bins, tracks) that `genobeam build` would store.

    It is float16, or float32 in a window that float16 cannot hold. `WriteDataset` then makes the
    whole dataset float32. For `ToExample`, which needs one type, give `target_dtype`.

    Args:
        targets: A targets table, a folder of tracks, a pattern, or one or several tracks.
        bin: Bin width in base pairs.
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
        self._options: dict[str, Any] = {"targets": targets, "bin": bin, "crop": crop} | options

    def expand(self, windows: Any) -> Any:
        if _has_targets(windows):
            raise InputError(
                "A second AddTargets would discard the tracks of the first. Give all the tracks "
                "to one AddTargets, as a list or in one table."
            )
        config, notes = self._config(windows), Notes()
        aliases = identify(config.aliases) if config.aliases else None
        contigs = genome.open_genome(identify(config.fasta), notes, aliases).contigs
        tracks = TrackPlanner(config, config.transform, notes)
        tracks.check(has_minus_rows=False)
        grid = make_grid(config, contigs, 1, config.bin, notes)
        notes.log()
        self.facts = {
            "crop": config.crop,
            "bin": config.bin,
            "tracks": list(tracks.table.tracks),
            "transform": config.transform,
            "targets_text": tracks.table.text(),
            "inputs": tracks.inputs(),
            "features": metadata_of(windows).features
            | {"target": StoredFeature.of_tracks(1, len(tracks.tracks), tracks.rules.dtype)},
        }
        binner = WindowBinner(grid, tracks.rules, tracks.tracks, config.crop)
        batches = windows | beam.BatchElements(_BATCH_WINDOWS, _BATCH_WINDOWS)
        return batches | "Bin" >> beam.FlatMap(_add, binner)

    def _config(self, windows: Any) -> BuildConfig:
        """The options of a build with one bin, which are checked as any build's are."""
        earlier = metadata_of(windows)
        files = {"fasta": earlier.fasta, "aliases": earlier.aliases}
        options = {name: file.path for name, file in files.items() if file} | self._options
        if "fasta" not in options:
            raise InputError("AddTargets needs ReadWindows before it, or fasta=.")
        return BuildConfig(**options, length=2 * options["crop"] + options["bin"])


def _has_targets(windows: Any) -> bool:
    """Whether they come from `AddTargets`, with no step of the user's to rename its `target`."""
    step = windows.producer
    while step is not None and not isinstance(step.transform, HasMetadata):
        step = step.parent
    if step is None:
        return False
    return isinstance(step.transform, AddTargets) or any(map(_has_targets, step.inputs))


def _add(windows: list[Any], binner: WindowBinner) -> Iterator[Window]:
    if taken := [window for window in windows if "target" in window]:
        raise InputError(
            f"AddTargets would discard the target that {place_of(taken[0])} already has. Rename "
            "or remove that first."
        )
    count("windows_binned", len(windows))
    for window, target in zip(windows, binner.targets(windows), strict=True):
        yield {**window, "target": target}
