"""Gives a build's windows their splits: the user's, the previous version's, or new ones."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from genobeam.arrays import TEXT, Bools, Columns
from genobeam.dataset import plan_file
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, Notes, counted, some
from genobeam.inputs.chains import read_alignment
from genobeam.inputs.contigs import Contigs, is_mitochondrion
from genobeam.inputs.files import InputFile
from genobeam.inputs.genome import Genome, reader
from genobeam.inputs.regions import Regions, read_regions
from genobeam.inputs.text import TextFile
from genobeam.intervals import Spans
from genobeam.jobs.plan import spread
from genobeam.jobs.selection import search
from genobeam.options.build import DEFAULT_SHARE, BuildConfig
from genobeam.options.kinds import flag
from genobeam.records.batches import concatenate
from genobeam.records.encodings import reverse_complement
from genobeam.windows import alphagenome_folds, split_map, splits
from genobeam.windows.homology.audit import Audit
from genobeam.windows.negatives import nearest_splits
from genobeam.windows.split_map import SplitMap
from genobeam.windows.splits import Wanted, hold_out
from genobeam.windows.subsample import pool_to_deal
from genobeam.windows.windows import Windows

if TYPE_CHECKING:
    from genobeam.jobs.build import BuildJob

_SAMPLED_SHARDS = 8
_SAMPLED_BASES = 10_000
_SAME_GENOME = 0.9
"""The identity of a dataset's bases with the FASTA's, above which its coordinates hold here."""
_NEW_SERIES = "To start a new series, with new splits, give --out another folder."


@dataclass(frozen=True)
class SplitRule:
    """How windows got their splits, so that further windows can get theirs in the same way."""

    previous: StoredDataset | None
    wanted: Wanted | None = None
    """Given where the options, and not a file, decide the splits."""
    inherited: SplitMap | None = None
    """The regions of --splits-from or of the previous version, on this genome."""
    place: Callable[[Windows, Notes], Windows] | None = None
    """Puts windows in the splits of their regions, if regions gave the splits."""
    is_dealt: bool = False
    """Whether genobeam chose where every split lies."""
    found: Audit | None = None
    """The near-copies among the windows, if the splits were to keep them together."""

    def place_further(self, further: Windows, placed: Windows) -> Windows:
        """Puts further windows in the splits of their regions, or else of the nearest placed ones.

        It leaves out those that lie in no split, or that the previous version had in another.
        """
        names, previous = placed.split_names, self.previous
        if self.place and len(further):
            try:
                further = self.place(further, Notes())
            except InputError:  # none of them lies in a split
                further = further.take(np.zeros(len(further), bool))
            numbers = [names.index(name) if name in names else -1 for name in further.split_names]
            split = np.array(numbers, np.int64)[further.split]
        else:
            split = nearest_splits(further, placed)
            if previous and {*previous.manifest.splits} == {*names}:
                for number, name in enumerate(names):
                    elsewhere = _bases_of(previous, set(names) - {name}, further.contigs)
                    split[(split == number) & elsewhere.overlaps(*further.on_axis())] = -1
        return replace(further, split=split.astype(np.int16), split_names=names).take(split >= 0)

    def were_stored(self, windows: Windows) -> Bools:
        """Says whether each window shares a base with one of the version whose splits it keeps."""
        if self.previous is None or self.wanted is None or self.inherited is None:
            return np.zeros(len(windows), bool)
        stored = _bases_of(self.previous, self.previous.manifest.splits, windows.contigs)
        return stored.overlaps(*windows.on_axis())

    def regions(self, windows: Windows, seed: int) -> Columns:
        """Returns the splits of the final windows, as regions that cover the genome."""
        known = (self.inherited or SplitMap.empty(windows.contigs)).with_windows(windows)
        length = int(np.mean(windows.end - windows.start))
        return known.covering(length, self.wanted, seed).columns()


def assign_splits(
    windows: Windows, job: "BuildJob", genome: Genome, previous: StoredDataset | None, notes: Notes
) -> tuple[Windows, SplitRule]:
    """Puts every window into a split. The rows of a table may have theirs already."""
    rule = SplitRule(previous if previous and previous.coordinates else None)
    if job.config.splits_from:
        windows, rule = _from_regions(windows, job, rule, notes)
    elif windows.split_names:
        windows = _as_given(windows, job.config)
    else:
        windows, rule = _from_options(windows, job, genome, rule, notes)
    for name, count in windows.counts().items():
        if not count:
            raise InputError(
                f"The split {name} would be empty: each of its rows is dropped "
                f"({', '.join(windows.drops.counts())}). Loosen that option."
            )
    if rule.wanted is None and rule.previous:
        warn_of_moves(windows, rule.previous, notes)
    return windows, rule


def _from_regions(
    windows: Windows, job: "BuildJob", rule: SplitRule, notes: Notes
) -> tuple[Windows, SplitRule]:
    """Gives the windows the splits of --splits-from, by position or through an alignment."""
    config, dataset, contigs = job.config, job.splits_from, windows.contigs
    path, inherited, holds_out = str(config.splits_from), None, any(_named(config))
    if windows.split_names:
        raise InputError(
            f"The rows of {_tables(config)} have splits, which --splits-from would replace. "
            "Leave --splits-from out, or ignore theirs with --columns split=none."
        )
    if dataset:
        regions = _regions_of(dataset)
    else:
        regions = read_regions(TextFile(path, config.text_encoding, notes), notes)
        if config.transform == "alphagenome" and alphagenome_folds.are_borzois(regions):
            own = None if config.alignment else contigs
            regions = alphagenome_folds.widened(regions, own, notes)
            if holds_out:
                regions = alphagenome_folds.as_splits(regions, *_named(config))
                holds_out = False
    if config.alignment:
        alignment = TextFile(config.alignment, config.text_encoding, notes)

        def place(given: Windows, notes: Notes) -> Windows:
            chains = read_alignment(alignment)
            return split_map.by_orthologue(given, regions, chains, config.aligned_as, notes)
    else:
        inherited = split_map.of_regions(regions, contigs, config.length, notes)
        if dataset and (clash := _other_bases(dataset, contigs, job.fasta)):
            raise InputError(
                f"{dataset.folder} is of another genome: {clash}, so its coordinates mean nothing "
                "here. Give an --alignment of the two genomes, or leave --splits-from out."
            )

        def place(given: Windows, notes: Notes) -> Windows:
            return split_map.by_position(given, inherited, path, notes)

    windows = place(windows, notes)
    if holds_out:
        windows = _held_out(windows, config, path)
    return windows, replace(rule, inherited=inherited, place=place)


def _as_given(windows: Windows, config: BuildConfig) -> Windows:
    """Keeps the splits that the rows have, and refuses options that those would override."""
    names, path = windows.split_names, _tables(config)
    if not config.folds and not set(names).isdisjoint(chain(*_named(config))):
        return _held_out(windows, config, path)
    for name in ("valid", "test", "folds"):
        choice = getattr(config, name)
        if choice or (choice == 0 and name in names):
            raise InputError(
                f"The rows of {path} have splits ({some(names)}), which would override "
                f"{flag(name)}. Leave it out, or ignore theirs with --columns split=none."
            )
    return windows


def _from_options(
    windows: Windows, job: "BuildJob", genome: Genome, rule: SplitRule, notes: Notes
) -> tuple[Windows, SplitRule]:
    """Makes the splits that --valid, --test and --folds ask for, or keeps the previous ones."""
    config, previous, groups = job.config, rule.previous, job.config.homology == "group"
    is_table = job.fasta.columns is not None
    if is_table and (named := [*chain(*_named(config))]):
        raise InputError(
            f"The rows of {config.sequences} have no contigs or folds, so {named[0]} cannot be "
            "held out. Give a fraction, or add a column named split that says train, valid or test."
        )
    wanted = _wanted(config, windows.contigs, notes)
    rule = replace(rule, wanted=wanted, is_dealt=not any(_named(config)))
    has_shares = sum(isinstance(each, float) for each in wanted.values()) > 1
    if config.preset and has_shares:
        notes.warn(
            "own-splits",
            "These splits are genobeam's own, so they suit training from scratch. The "
            f"published {config.preset} model was trained on parts of every one of them. To "
            "fine-tune it, hold out its own folds with --splits-from.",
        )
    if previous:
        _check_asks_the_same(config, previous, list(wanted))
    if config.subsample and has_shares:
        windows = pool_to_deal(windows, wanted, config.subsample, config.seed)
    if previous is None or len(wanted) == 1:
        found = search(windows, genome, config) if groups and has_shares else None
        links = found.links(windows) if found else None
        windows = splits.assign(windows, wanted, config.seed, not config.tiles, notes, links)
        return windows, replace(rule, found=found)

    earlier = _earlier_regions(previous, windows.contigs, job.fasta)
    notes.tell(f"Keeping the splits of the previous version, {previous.folder}.")
    length = int(np.mean(windows.end - windows.start))
    inherited = SplitMap.of(earlier, windows.contigs).covering(length, wanted, config.seed)

    def place(given: Windows, notes: Notes) -> Windows:
        return split_map.by_position(given, inherited, "The previous version", notes)

    windows = place(windows, notes)
    found = search(windows, genome, config) if groups and rule.is_dealt else None
    rule = replace(rule, inherited=inherited, place=place, found=found)
    if found:
        links, is_new = found.links(windows), inherited.place(windows)[1] == 0
        windows = split_map.with_their_copies(windows, links, is_new, rule.were_stored(windows))
    return windows, rule


def _earlier_regions(previous: StoredDataset, contigs: Contigs, fasta: InputFile) -> Regions:
    """Returns the previous version's splits as regions, unless it is of another genome."""
    earlier = _regions_of(previous)
    if (contigs.numbers(earlier.chrom) < 0).all():
        raise InputError(
            f"The FASTA has no contig of {previous.folder} ({some([*earlier.lengths])}), so "
            "this version cannot keep that one's splits. If the contigs were renamed, give "
            f"--aliases. {_NEW_SERIES}"
        )
    clash = split_map.other_length(earlier.lengths, contigs)
    if clash := clash or _other_bases(previous, contigs, fasta):
        raise InputError(
            f"The FASTA is another assembly than that of {previous.folder}: {clash}. This "
            f"version cannot keep that one's splits. {_NEW_SERIES}"
        )
    return earlier


def _wanted(config: BuildConfig, contigs: Contigs, notes: Notes) -> Wanted:
    if config.folds:
        return {f"fold{number}": 1 / config.folds for number in range(config.folds)}
    wanted: dict[str, float | list[int]] = {"train": 1.0}
    for name, choice in (("valid", config.valid), ("test", config.test)):
        if isinstance(choice, tuple):
            held: float | list[int] = contigs.select(choice, f"--{name}", notes)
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


def _held_out(windows: Windows, config: BuildConfig, path: str) -> Windows:
    """Holds out the folds that --valid and --test name."""
    folds = hold_out(windows.split_names, *_named(config))
    if any(isinstance(share, float) and share for share in (config.valid, config.test)):
        raise InputError(
            f"{path} gives the splits, so --valid and --test take the names of its folds, "
            "and not a fraction."
        )
    return replace(windows, folds=folds)


def _named(config: BuildConfig) -> list[tuple[str, ...]]:
    """Returns the names in --valid, and those in --test."""
    return [choice if isinstance(choice, tuple) else () for choice in (config.valid, config.test)]


def _tables(config: BuildConfig) -> str:
    """Names the files from which the rows may have their splits."""
    tables = config.intervals, config.sequences, config.label_table, config.variants
    return " or ".join(filter(None, tables))


def _check_asks_the_same(config: BuildConfig, previous: StoredDataset, names: list[str]) -> None:
    def choice(options: dict[str, object], name: str) -> object:
        return DEFAULT_SHARE if options.get(name) is None else options[name]

    old, new = previous.manifest, config.resolved()
    changed = [flag(n) for n in ("valid", "test") if choice(old.options, n) != choice(new, n)]
    # A split that has lost all its windows still has its regions.
    regions = plan_file.table_of(previous, "regions") if set(old.splits) < set(names) else {}
    had = {*old.splits, *(regions["split"].tolist() if regions else ())}
    if changed or had != set(names):
        raise InputError(
            f"A new version keeps the splits of {previous.folder} ({some([*old.splits])}), "
            "so that no model is tested on what an earlier one was trained on. It cannot have "
            f"{'another ' + changed[0] if changed else some(names)}. {_NEW_SERIES}"
        )


def warn_of_moves(windows: Windows, previous: StoredDataset, notes: Notes) -> None:
    """Warns where the user's splits hold out bases that the previous version trained on."""
    trained = _bases_of(previous, previous.manifest.folds.get("train", ["train"]), windows.contigs)
    is_training, (starts, ends) = windows.training_splits()[windows.split], windows.on_axis()
    was_trained_on = trained.overlaps(starts, ends) & ~is_training
    # An overlap that this version has too is --leakage's to drop or to report.
    was_trained_on &= ~Spans.union(starts[is_training], ends[is_training]).overlaps(starts, ends)
    if count := int(was_trained_on.sum()):
        notes.warn(
            "earlier-train",
            f"Your splits hold out {counted(count, 'window')} with bases in the train split of "
            f"{previous.folder}. Do not test a model of that version on this one.",
        )


def _bases_of(dataset: StoredDataset, names: Collection[str], contigs: Contigs) -> Spans:
    """Returns the bases that some splits of a dataset store."""
    rows, splits = dataset.coordinates, dataset.manifest.splits
    contig = contigs.numbers(rows["chrom"])
    own = np.repeat([name in names for name in splits], list(splits.values())) & (contig >= 0)
    return Spans.union(*contigs.on_axis(contig[own], rows["start"][own], rows["end"][own]))


def _regions_of(dataset: StoredDataset) -> Regions:
    """Returns a dataset's stored windows, flanks included, and the regions that it records."""
    splits = dataset.manifest.splits
    split = np.repeat(np.array(list(splits), TEXT), list(splits.values()))
    rows = dataset.coordinates | {"split": split, "is_free": np.zeros(len(split), bool)}
    if recorded := plan_file.table_of(dataset, "regions"):
        rows = concatenate([rows, recorded])
    lengths = plan_file.contig_lengths(recorded) | dataset.manifest.contigs
    places = rows["chrom"], rows["start"], rows["end"]
    is_free = None if dataset.is_basenji else rows["is_free"]
    return Regions(dataset.folder, *places, rows["split"], lengths, is_free)


def _other_bases(dataset: StoredDataset, contigs: Contigs, file: InputFile) -> str:
    """Says how a sample of a dataset's bases differs from the FASTA's, if it does."""
    schema, rows, fasta = dataset.schema, dataset.coordinates, reader(file)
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
