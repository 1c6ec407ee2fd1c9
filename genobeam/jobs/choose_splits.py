"""Gives a build's windows their splits: the user's, the previous version's, or new ones."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np

from genobeam import storage
from genobeam.arrays import TEXT, Bools, Columns, Ints
from genobeam.dataset import coordinates, layout, plan_file
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, Notes, counted, some
from genobeam.inputs.chains import read_alignment
from genobeam.inputs.contigs import Contigs, is_mitochondrion
from genobeam.inputs.files import InputFile
from genobeam.inputs.genome import GenomeReader, reader
from genobeam.inputs.regions import Regions, read_regions
from genobeam.inputs.text import TextFile
from genobeam.intervals import Spans
from genobeam.jobs.track_plan import spread
from genobeam.options.build import DEFAULT_SHARE, BuildConfig
from genobeam.options.kinds import flag
from genobeam.records.encodings import reverse_complement
from genobeam.windows import splits, splits_from
from genobeam.windows.split_map import SplitMap
from genobeam.windows.splits import hold_out
from genobeam.windows.windows import Windows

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


Links = Callable[[Windows], tuple[Ints, Ints] | None]
"""Gives the pairs of windows to keep in one split, if any."""

_NEW_SERIES = "To start a new series, with new splits, give --out another folder."


class SplitPlanner:
    """Decides the splits, and then records them as regions.

    Attributes:
        wanted: Each split's share or contigs, where the options and not a file give the splits.
    """

    def __init__(
        self,
        config: BuildConfig,
        fasta: InputFile,
        contigs: Contigs,
        predecessor: StoredDataset | None,
        notes: Notes,
    ) -> None:
        self._config, self._fasta, self._contigs, self._notes = config, fasta, contigs, notes
        self._predecessor = predecessor if predecessor and predecessor.coordinates else None
        self._inherited: SplitMap | None = None
        self.wanted: dict[str, float | list[int]] | None = None

    @property
    def dealt(self) -> bool:
        """Whether genobeam chose where every split lies."""
        return bool(self.wanted) and not any(self._named)

    def assign(self, windows: Windows, links: Links) -> Windows:
        """Puts every window into a split. Those of a table may have theirs already."""
        config = self._config
        if config.splits_from:
            windows = self._from_regions(windows, config.splits_from)
        elif windows.split_names:
            windows = self._as_given(windows, self._table)
        else:
            windows = self._made(windows, links)
        for name, count in windows.counts().items():
            if not count:
                raise InputError(
                    f"The split {name} would be empty: each of its rows is dropped "
                    f"({', '.join(windows.drops.counts())}). Loosen that option."
                )
        if self.wanted is None and self._predecessor:
            self._warn_of_moves(windows, self._predecessor)
        return windows

    def by_region(self, windows: Windows) -> Windows | None:
        """Further windows in the splits of their regions, or None if no regions gave the splits."""
        if not self._config.splits_from and self._inherited is None:
            return None
        try:
            return self._placed(windows, Notes())
        except InputError:  # none of them lies in a split
            return windows.take(np.zeros(len(windows), bool))

    def were_stored(self, windows: Windows) -> Bools:
        """Whether each window shares a base with one of the version whose splits it keeps."""
        if self._predecessor is None or self.wanted is None or self._inherited is None:
            return np.zeros(len(windows), bool)
        return self._stored_before.overlaps(*windows.on_axis())

    def would_move(self, windows: Windows) -> Bools:
        """Whether the previous version stored any of each window's bases in another split."""
        moves, spans = np.zeros(len(windows), bool), windows.on_axis()
        if (earlier := self._predecessor) and {*earlier.manifest.splits} == {*windows.split_names}:
            for number, name in enumerate(windows.split_names):
                others = [other for other in earlier.manifest.splits if other != name]
                moves |= (windows.split == number) & self._bases_of(earlier, others).overlaps(
                    *spans
                )
        return moves

    def regions(self, windows: Windows) -> Columns:
        """Regions that cover the genome, for the final windows."""
        earlier = self._inherited or SplitMap.empty(self._contigs)
        covered = earlier.with_windows(windows).covering(
            int(np.mean(windows.end - windows.start)), self.wanted, self._config.seed
        )
        return covered.columns()

    def _from_regions(self, windows: Windows, path: str) -> Windows:
        config, notes = self._config, self._notes
        if windows.split_names and config.intervals:
            raise InputError(
                f"The rows of {self._table} have splits, which --splits-from would replace. "
                "Leave --splits-from out, or ignore theirs with --columns split=none."
            )
        if config.alignment is None:
            self._inherited = splits_from.split_map(
                self._regions, self._contigs, config.length, notes
            )
            if self._source is not None and (clash := self._other_bases(self._source)):
                raise InputError(
                    f"{self._source.folder} is of another genome: {clash}, so its coordinates mean "
                    "nothing here. Give an --alignment of the two genomes, or leave --splits-from "
                    "out."
                )
        windows = self._placed(windows, notes)
        return self._held_out(windows, path) if any(self._named) else windows

    def _other_bases(self, dataset: StoredDataset) -> str:
        return other_bases(dataset, self._contigs, reader(self._fasta))

    def _placed(self, windows: Windows, notes: Notes) -> Windows:
        config = self._config
        if self._inherited is not None:
            path = config.splits_from or "The previous version"
            return splits_from.by_position(windows, self._inherited, path, notes)
        alignment = read_alignment(TextFile(str(config.alignment), config.text_encoding, notes))
        return splits_from.by_orthologue(
            windows, self._regions, alignment, config.aligned_as, notes
        )

    @cached_property
    def _source(self) -> StoredDataset | None:
        return dataset_at(self._config.splits_from)

    @cached_property
    def _regions(self) -> Regions:
        config, notes = self._config, self._notes
        if self._source is not None:
            return of_dataset(self._source)
        return read_regions(TextFile(str(config.splits_from), config.text_encoding, notes), notes)

    def _as_given(self, windows: Windows, path: str) -> Windows:
        config, names = self._config, windows.split_names
        if not config.folds and not set(names).isdisjoint(chain(*self._named)):
            return self._held_out(windows, path)
        for name in ("valid", "test", "folds"):
            choice = getattr(config, name)
            if choice or (choice == 0 and name in names):
                raise InputError(
                    f"The rows of {path} have splits ({some(names)}), which would override "
                    f"{flag(name)}. Leave it out, or ignore theirs with --columns split=none."
                )
        return windows

    def _made(self, windows: Windows, links: Links) -> Windows:
        config = self._config
        self.wanted = wanted = self._wanted()
        has_shares = sum(isinstance(each, float) for each in wanted.values()) > 1
        if config.preset and has_shares:
            self._notes.warn(
                "own-splits",
                "These splits are genobeam's own, so they suit training from scratch. The "
                f"published {config.preset} model was trained on parts of every one of them. To "
                "fine-tune it, hold out its own folds with --splits-from.",
            )
        if self._predecessor is not None:
            self._check_asks_the_same(self._predecessor, list(wanted))
            if len(wanted) > 1:
                return self._as_before(windows, self._predecessor, links)
        linked = links(windows) if has_shares else None
        return splits.assign(windows, wanted, config.seed, not config.tiles, self._notes, linked)

    def _as_before(self, windows: Windows, predecessor: StoredDataset, links: Links) -> Windows:
        """Gives the windows the splits of the previous version's regions."""
        config, contigs, earlier = self._config, self._contigs, of_dataset(predecessor)
        if (contigs.numbers(earlier.chrom) < 0).all():
            raise InputError(
                f"The FASTA has no contig of {predecessor.folder} ({some([*earlier.lengths])}), so "
                "this version cannot keep that one's splits. If the contigs were renamed, give "
                f"--aliases. {_NEW_SERIES}"
            )
        if clash := splits_from.other_length(earlier.lengths, contigs) or self._other_bases(
            predecessor
        ):
            raise InputError(
                f"The FASTA is another assembly than that of {predecessor.folder}: {clash}. This "
                f"version cannot keep that one's splits. {_NEW_SERIES}"
            )
        self._notes.tell(f"Keeping the splits of the previous version, {predecessor.folder}.")
        known = SplitMap.of(earlier, contigs)
        length = int(np.mean(windows.end - windows.start))
        self._inherited = known.covering(length, self.wanted, config.seed)
        windows = self._placed(windows, self._notes)
        if lost := [name for name in self.wanted or () if name not in windows.split_names]:
            raise InputError(
                f"No window lies where {predecessor.folder} has {lost[0]}. {_NEW_SERIES}"
            )
        if self.dealt and (linked := links(windows)) is not None:
            is_new = self._inherited.place(windows)[1] == 0
            windows = splits_from.with_their_copies(
                windows, linked, is_new, self.were_stored(windows)
            )
        return windows

    def _check_asks_the_same(self, predecessor: StoredDataset, names: list[str]) -> None:
        def choice(options: dict[str, object], name: str) -> object:
            return DEFAULT_SHARE if options.get(name) is None else options[name]

        old, new = predecessor.manifest, self._config.resolved()
        changed = [flag(n) for n in ("valid", "test") if choice(old.options, n) != choice(new, n)]
        if changed or set(old.splits) != set(names):
            raise InputError(
                f"A new version keeps the splits of {predecessor.folder} ({some([*old.splits])}), "
                "so that no model is tested on what an earlier one was trained on. It cannot have "
                f"{'another ' + changed[0] if changed else some(names)}. {_NEW_SERIES}"
            )

    def _warn_of_moves(self, windows: Windows, predecessor: StoredDataset) -> None:
        """The user's splits are kept even where they contradict the previous version's."""
        manifest = predecessor.manifest
        parts = [name for name in manifest.folds.get("train", ["train"]) if name in manifest.splits]
        trained = self._bases_of(predecessor, parts)
        is_training = windows.training_splits()[windows.split]
        was_trained_on = trained.overlaps(*windows.on_axis()) & ~is_training
        # An overlap that this version has too is --leakage's to drop or to report.
        starts, ends = windows.on_axis()
        was_trained_on &= ~Spans.union(starts[is_training], ends[is_training]).overlaps(
            starts, ends
        )
        if count := int(was_trained_on.sum()):
            self._notes.warn(
                "earlier-train",
                f"Your splits hold out {counted(count, 'window')} with bases in the train split of "
                f"{predecessor.folder}. Do not test a model of that version on this one.",
            )

    @cached_property
    def _stored_before(self) -> Spans:
        assert self._predecessor is not None
        return self._bases_of(self._predecessor, list(self._predecessor.manifest.splits))

    def _bases_of(self, dataset: StoredDataset, names: list[str]) -> Spans:
        """The bases that some splits of a dataset store."""
        rows, splits = dataset.coordinates, dataset.manifest.splits
        contig = self._contigs.numbers(rows["chrom"])
        own = np.repeat([name in names for name in splits], list(splits.values())) & (contig >= 0)
        return Spans.union(
            *self._contigs.on_axis(contig[own], rows["start"][own], rows["end"][own])
        )

    @property
    def _table(self) -> str:
        """Names the files from which the rows may have their splits."""
        config = self._config
        return " or ".join(filter(None, (config.intervals, config.label_table, config.variants)))

    @property
    def _named(self) -> list[tuple[str, ...]]:
        """The names in --valid, and those in --test."""
        return [c if isinstance(c, tuple) else () for c in (self._config.valid, self._config.test)]

    def _held_out(self, windows: Windows, path: str) -> Windows:
        folds, choices = hold_out(windows.split_names, *self._named), self._config
        if any(isinstance(share, float) and share for share in (choices.valid, choices.test)):
            raise InputError(
                f"{path} gives the splits, so --valid and --test take the names of its folds, "
                "and not a fraction."
            )
        return replace(windows, folds=folds)

    def _wanted(self) -> dict[str, float | list[int]]:
        config, contigs = self._config, self._contigs
        if config.folds:
            return {f"fold{number}": 1 / config.folds for number in range(config.folds)}
        wanted: dict[str, float | list[int]] = {"train": 1.0}
        for name, choice in (("valid", config.valid), ("test", config.test)):
            if isinstance(choice, tuple):
                held: float | list[int] = contigs.select(choice, f"--{name}", self._notes)
            else:
                held = DEFAULT_SHARE if choice is None else choice
            if held:
                wanted[name] = held
        named = [set(choice) for choice in wanted.values() if isinstance(choice, list)]
        if len(named) == 2 and (both := named[0] & named[1]):
            raise InputError(
                f"--valid and --test both name {contigs.names[min(both)]} "
                f"({counted(len(both), 'contig')} in all). Give each contig to one."
            )
        return wanted
