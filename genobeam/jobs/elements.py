"""What the transforms do with a pipeline's dicts: bin their tracks, and make records of them."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from genobeam.arrays import Array
from genobeam.errors import InputError, Notes, quote, some
from genobeam.inputs.contigs import full_name
from genobeam.inputs.files import InputFile
from genobeam.inputs.genome_set import GenomeSet
from genobeam.jobs.build import BuildJob
from genobeam.jobs.source import make_features, read_letters
from genobeam.jobs.targets import WindowStarts, float32_warning, on_strand
from genobeam.options.groups import JobOptions, LeakageOptions
from genobeam.options.kinds import SPLITS, TRACKS, WINDOW_SIZE, WINDOWS, Whole, option
from genobeam.records.batches import Batch
from genobeam.records.encodings import ENCODINGS, Encoding
from genobeam.records.feature import Feature, conform, declare, place_of
from genobeam.records.schema import Record, StoredFeature
from genobeam.tracks.binning import Grid, Rules, TrackWindows, bin_windows
from genobeam.tracks.discovery import measured_contigs, survey
from genobeam.tracks.spec import Track, TrackSpec
from genobeam.tracks.strands import check_reversible

PLAN_ROW = "plan_row"
"""The key under which a window from `PlanWindows` has its place in the dataset's order."""
SEQUENCES = ("sequence", "alt_sequence")
ALLELES = frozenset(("position", "ref", "alt"))
_PLACE = ("chrom", "start", "end", "strand")
_NEEDED = ("chrom", "start", "end", "sequence")
_NOT_STORED = ("split", "length")
_LISTS = {"string": "bytes", "int64": "int64", "float32": "float"}

Features = dict[str, StoredFeature]

_log = logging.getLogger("genobeam")


class WriteConfig(LeakageOptions, JobOptions):
    """The options of `WriteDataset`."""

    command: ClassVar[str] = "WriteDataset"

    crop: Whole = option(0, (WINDOWS, "BP"), "Unlabelled bases at each end of a window.", ge=0)
    bin: Whole | None = option(None, (TRACKS, "BP"), "Bin width in base pairs.", **WINDOW_SIZE)
    seed: Whole = option(0, (SPLITS, "N"), "Decides the order of the records.")

    def arguments(self) -> list[str]:
        return []


@dataclass(frozen=True)
class WindowMetadata:
    """What is true of every window in a collection, and is not written in the windows."""

    fasta: InputFile | None = None
    aliases: InputFile | None = None
    contigs: dict[str, int] = field(default_factory=dict)
    encoding: str = "uint8"
    crop: int | None = None
    bin: int | None = None
    tracks: list[TrackSpec] = field(default_factory=list)
    transform: str | None = None
    targets_text: bytes | None = None
    inputs: dict[str, InputFile] = field(default_factory=dict)
    """The files that the targets come from."""
    features: dict[str, StoredFeature] = field(default_factory=dict)
    classes: dict[str, list[str]] = field(default_factory=dict)
    folds: dict[str, list[str]] = field(default_factory=dict)
    mirrored: bool = True
    plan: BuildJob | None = None
    """The job of the `PlanWindows` that the windows come from."""


def place_names(fasta: InputFile | None) -> tuple[str, ...]:
    """Names the features that say where a window lies."""
    return (*_PLACE, "genome") if isinstance(fasta, GenomeSet) else _PLACE


def contig_of(window: Mapping[str, Any], fasta: InputFile | None) -> str:
    """Returns the full name of a window's contig."""
    if not isinstance(fasta, GenomeSet):
        return str(window["chrom"])
    if not isinstance(window.get("genome"), str) or window["genome"] not in fasta.names:
        raise InputError(
            f"The FASTA has several genomes, so {place_of(window)} needs a genome, which is one "
            f"of {some(fasta.names)}."
        )
    return full_name(window["genome"], window["chrom"])


def letters_of(fasta: InputFile, windows: list[Record], are_variants: bool = False) -> Batch:
    """Reads the `sequence` of each window and, for variants, its `alt_sequence`."""
    names = (*place_names(fasta), *(ALLELES if are_variants else ()))
    found = read_letters(fasta, {n: [window[n] for window in windows] for n in names}, are_variants)
    return {name: list(map(bytes, sequences)) for name, sequences in found.items()}


def refuse_nulls(element: Mapping[str, Any]) -> None:
    """Refuses None, which is what a table's null becomes, alone or in a list."""
    for name, value in element.items():
        if value is None or (isinstance(value, list | tuple) and any(v is None for v in value)):
            raise InputError(
                f"{quote(name)} in {place_of(element)} has a missing value (None), which a record "
                "cannot hold. Fill it in, or filter out such windows, in an earlier step."
            )


def infer(name: str, value: object) -> StoredFeature:
    """Returns the feature that holds some text, a number, or a list of numbers."""
    if isinstance(value, str):
        return _listed(name, "string", ())
    numbers = np.asarray(value)
    if numbers.dtype.kind not in "biuf":
        raise InputError(f"The feature {quote(name)} is not text, numbers or an array.")
    return _listed(name, "float32" if numbers.dtype.kind == "f" else "int64", numbers.shape)


@lru_cache(maxsize=1024)
def _listed(name: str, dtype: str, shape: tuple[int, ...]) -> StoredFeature:
    role = "label" if name == "label" and dtype != "string" else None
    return StoredFeature.model_validate(
        {"type": _LISTS[dtype], "dtype": dtype, "shape": shape, "role": role}
    )


_of_sequence = lru_cache(maxsize=1024)(StoredFeature.of_sequence)


def refuse_loss(name: str, value: Any, window: Mapping[str, Any]) -> None:
    """Refuses undeclared floats of which float32 would lose more than the last decimals."""
    if isinstance(value, str | int) or (given := np.asarray(value)).dtype != np.float64:
        return
    with np.errstate(over="ignore", invalid="ignore"):
        stored = given.astype(np.float32)
        lost = (abs(stored - given) >= 1) | ((given != 0) & (stored == 0))
    if lost.any():
        raise InputError(
            f"{quote(name)} in {place_of(window)} has {given[lost][0]}, which float32 cannot hold. "
            f"Add features={{{name!r}: genobeam.Feature('float64')}}, or 'float32' to round it."
        )


def check_alike(one: Features, other: Features) -> None:
    """Refuses two sets of features that differ."""
    if one == other:
        return
    if absent := sorted(one.keys() ^ other.keys()):
        raise InputError(f"Some records have {some(absent)}, and some do not. Give it to all.")
    name = next(name for name in one if one[name] != other[name])
    kinds = sorted(f"{f.dtype} {f.shape or ''}".strip() for f in (one[name], other[name]))
    raise InputError(
        f"The feature {quote(name)} is {kinds[0]} in some records and {kinds[1]} in others. Make "
        f"them alike, or declare it, as in features={{{name!r}: genobeam.Feature('float32')}}."
    )


@dataclass
class Recorder:
    """Makes a record of each element. An axis of bases has no size until all lengths are known."""

    config: WriteConfig
    metadata: WindowMetadata
    features: dict[str, Feature]
    planned: Features
    """The features that `PlanWindows` gave the windows, if they come from it."""
    _known: dict[Any, Features] = field(default_factory=dict)
    """What is declared of the windows that have some length and keys."""

    def record(self, element: Mapping[str, Any]) -> tuple[Record, Features]:
        """Returns an element's values in their stored form, and how each is stored."""
        window = self._window(element)
        length = window["end"] - window["start"]
        if not (declared := self._known.get(kind := (length, *window))):
            declared = self._known[kind] = self._declared(window, length)
        makers = {n: f.make for n, f in self.features.items() if f.make and n not in window}
        if makers:
            window |= make_features(window | self._letters(window), makers, declared)
        if absent := sorted(declared.keys() - window.keys()):
            raise InputError(f"The feature {quote(absent[0])} is not in {place_of(window)}.")
        if isinstance(window["sequence"], bytes | str):
            window |= encode_one(window, ENCODINGS[self.metadata.encoding])
        features, record = {}, {}
        for name, value in window.items():
            feature = declared.get(name) or self._undeclared(name, value, window)
            features[name] = feature
            if feature.role == "sequence":
                feature = _of_sequence(self.metadata.encoding, length)
            if feature.channels == "tracks" and getattr(value, "dtype", None) == np.float32:
                feature = feature.widened()
            record[name] = conform(name, feature, value, window)
        return record, features

    def fasta_letters(self, windows: list[Record]) -> list[bytes | None]:
        """Reads each window's letters from the FASTA, if they are what its sequence encodes."""
        found: list[bytes | None] = [None] * len(windows)
        names = (contig_of(window, self.metadata.fasta) for window in windows)
        known = [at for at, name in enumerate(names) if name in self.metadata.contigs]
        if self.metadata.fasta and known:
            letters = letters_of(self.metadata.fasta, [windows[at] for at in known])["sequence"]
            encoded = ENCODINGS[self.metadata.encoding].encode_all(letters)
            for at, bases, stored in zip(known, letters, encoded, strict=True):
                if np.array_equal(stored, windows[at]["sequence"]):
                    found[at] = bases
        return found

    def _window(self, element: Mapping[str, Any]) -> Record:
        if not isinstance(element, Mapping) or not element.keys() >= set(_NEEDED):
            raise InputError(f"WriteDataset takes dicts with {some(_NEEDED)}, as from ReadWindows.")
        refuse_nulls(element)
        fasta = self.metadata.fasta
        if isinstance(fasta, GenomeSet) and contig_of(element, fasta) not in self.metadata.contigs:
            raise InputError(f"The genome {element['genome']} does not have {place_of(element)}.")
        window = {name: value for name, value in element.items() if name not in _NOT_STORED}
        if self.planned:
            window.pop(PLAN_ROW, None)
        if element.get("length", own := window["end"] - window["start"]) != own:
            raise InputError(f"The length of {place_of(window)} must be its own. Rename yours.")
        if window.setdefault("strand", "+") not in ("+", "-"):
            raise InputError(f"The strand of {place_of(window)} is neither + nor -.")
        return window

    def _declared(self, window: Record, length: int) -> Features:
        config, metadata = self.config, self.metadata
        bins = _bins_of(window, config.crop, config.bin or 1)
        declared = {
            name: feature.fitted(None if feature.per == "base" else length, config.crop, config.bin)
            for name, feature in (metadata.features | self.planned).items()
            if name in window
        }
        sequence = StoredFeature.of_sequence(metadata.encoding, None)
        declared |= {name: sequence for name in SEQUENCES if name in window}
        return declared | declare(self.features, None, bins if config.bin else None)

    def _undeclared(self, name: str, value: object, window: Record) -> StoredFeature:
        if name != "label" and not np.isscalar(value):
            raise InputError(
                f"{quote(name)} in {place_of(window)} is not declared, so the readers could not "
                f"tell how to crop or flip it. Add features={{{name!r}: genobeam.Feature(...)}}, "
                "or remove it."
            )
        refuse_loss(name, value, window)
        return infer(name, value)

    def _letters(self, window: Record) -> Record:
        """Returns the FASTA's letters, which have lower case, unless the sequence was changed."""
        if isinstance(window["sequence"], bytes | str):
            return {}
        codec, length = ENCODINGS[self.metadata.encoding], window["end"] - window["start"]
        (letters,) = self.fasta_letters([window])
        return {"sequence": letters or codec.text(window["sequence"], length)}


def encode_one(window: Record, codec: Encoding) -> Record:
    """Returns the stored form of each sequence that a window has as letters."""
    letters = {name: window[name] for name in SEQUENCES if name in window}
    return {
        name: codec.encode(bases.encode("ascii", "replace") if isinstance(bases, str) else bases)
        for name, bases in letters.items()
    }


def _bins_of(window: Record, crop: int, width: int) -> int:
    """Returns how many bins a window's labelled span has."""
    span = int(window["end"]) - int(window["start"]) - 2 * crop
    if span < 1 or span % width:
        raise InputError(
            f"With crop={crop}, {place_of(window)} has no labelled span of whole bins of "
            f"{width} bp."
        )
    return span // width


@dataclass
class WindowBinner:
    """Bins one output for windows as they come, which `AddTargets` does. It has no cache."""

    grid: Grid
    """With any number of bins: that follows from each window's length."""
    rules: Rules
    tracks: Sequence[Track]
    crop: int
    _surveyed: set[int] = field(default_factory=set)
    _warned: set[str] = field(default_factory=set)

    def targets(self, windows: Sequence[Record]) -> list[Array]:
        """Returns each window's (bins, tracks) on its strand, in the dtype that it alone needs."""
        if any(window.get("strand") == "-" for window in windows):
            check_reversible([track.spec for track in self.tracks], "A window on the minus strand")
        by_bins = defaultdict(list)
        for at, window in enumerate(windows):
            by_bins[_bins_of(window, self.crop, self.grid.width)].append(at)
        found: dict[int, Array] = {}
        for bins, places in by_bins.items():
            binned = self._binned([windows[at] for at in places], bins)
            found.update(zip(places, binned, strict=True))
        pairs = [track.spec.strand_pair for track in self.tracks]
        return [on_strand(found[at], each.get("strand"), pairs) for at, each in enumerate(windows)]

    def _binned(self, windows: list[Record], bins: int) -> list[Array]:
        contig = np.array([self._contig(window) for window in windows])
        places = WindowStarts(
            contig,
            np.array([int(window["start"]) for window in windows]),
            np.array([window.get("strand") == "-" for window in windows]),
        )
        output = self.tracks[0].spec
        start = places.first_bin(self.crop, output.between_bases)
        if not self._surveyed.issuperset(contig.tolist()):
            survey(self.tracks, self.grid.contigs, contig, notes := Notes())
            if not (is_measured := measured_contigs(self.tracks, self.grid.contigs)[contig]).all():
                raise InputError(
                    f"No track has the contig of {place_of(windows[int(is_measured.argmin())])}, "
                    "so its targets would be false. Filter such windows out before AddTargets."
                )
            self._surveyed.update(contig.tolist())
            for warning in notes.warnings:
                self._warn_once(warning)
        wanted = TrackWindows(replace(self.grid, bins=bins), self.rules, self.tracks, contig, start)
        values, peaks, saturated = bin_windows(wanted)
        for track, count in zip(self.tracks, saturated.sum(axis=1).tolist(), strict=True):
            if count:
                self._warn_once(f"{track.spec.identifier} has bins that are limited to 65,504.")
        targets = [np.ascontiguousarray(target.T) for target in values]
        if len(unfit := np.flatnonzero(self.rules.needs_float32(peaks).any(axis=0))):
            self._warn_once(float32_warning(["the bins of some windows"], output.feature))
            again = replace(
                wanted, rules=self.rules.widened(), contig=contig[unfit], start=start[unfit]
            )
            for at, target in zip(unfit.tolist(), bin_windows(again).values, strict=True):
                targets[at] = np.ascontiguousarray(target.T)
        return targets

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            _log.warning("%s", warning)

    def _contig(self, window: Record) -> int:
        if (contig := self.grid.contigs.find(str(window["chrom"]))) is None:
            raise InputError(f"The FASTA has no contig for {place_of(window)}.")
        return contig
