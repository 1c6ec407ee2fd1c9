"""Settles what is scored and how: the transform, the tracks, the bins and the genes."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from genobeam import storage
from genobeam.arrays import Array, Columns
from genobeam.dataset import layout
from genobeam.dataset.manifest import Manifest, read_manifest
from genobeam.errors import InputError, Notes, ValidationError, counted, quote
from genobeam.jobs.targets import with_clip_rule
from genobeam.options.build import BuildConfig
from genobeam.predict.calling import Caller
from genobeam.predict.fitting import BINS_NEED_AN_AXIS
from genobeam.predict.options import PredictConfig
from genobeam.predict.scores import LOCAL_WINDOW, Genes, ScoredTrack, Scorer, Untransform
from genobeam.predict.source import deleted, first_build
from genobeam.tracks.spec import DEFAULT_TRANSFORM, TRANSFORMS, TrackSpec
from genobeam.tracks.strands import joint_name, strands_of
from genobeam.tracks.table import TargetsTable, track_positions


def model_facts(config: PredictConfig, dataset: Manifest) -> dict[str, Any]:
    """Returns what is stated of the model's `transform`, `clip` and `bin`.

    A flag comes first, then the dataset whose targets.txt is the model's table, and then the
    options that the variants were built with. A default of `build` states nothing.
    """
    built = first_build(dataset)
    settings = {
        name: value
        for name in ("transform", "bin")
        if (value := built.options.get(name)) and built.command == "build"
        if built.rules or value != BuildConfig.model_fields[name].default  # which older ones record
    }
    trained = None
    if config.targets and config.targets.endswith("/" + layout.TARGETS):
        with suppress(ValidationError):  # another program's manifest.json
            trained = read_manifest(storage.parent(config.targets))
    if trained and trained.transform:
        features = trained.record_schema.features.values()
        widths = {feature.axis.step for feature in features if feature.tracks and feature.axis}
        settings |= {"transform": trained.transform, "clip": trained.options.get("clip")}
        settings["bin"] = widths.pop() if len(widths) == 1 else None
    flags = {"transform": config.transform, "clip": config.clip, "bin": config.bin}
    return {name: value for name in flags if (value := flags[name] or settings.get(name))}


def make_scorer(
    caller: Caller,
    config: PredictConfig,
    table: TargetsTable | None,
    dataset: Manifest,
    variants: Columns,
    sample: tuple[str, Array],
    notes: Notes,
) -> Scorer:
    """Returns the scorer for --scores, and narrows the caller to --tracks.

    `sample` is the output's name and one prediction.
    """
    (output, predicted), settings = sample, model_facts(config, dataset)
    count = predicted.shape[-1] if predicted.ndim else 1
    bins, transform = predicted.size // count, settings.get("transform")
    if table is None:
        notes.tell("With no --targets, the predictions are scored as they are, and by number.")
        table = _numbered(output, count)
    else:
        transform = transform or _only_transform(table, config)
        _check_statistics(table, transform, config)
        table = with_clip_rule(table, transform, settings.get("clip"), notes)
    if config.tracks and predicted.ndim:
        table = _narrowed(table, config.tracks, caller, output)
    if predicted.ndim == 1 and count > 1 and not config.targets:
        notes.tell(f"{output} has one axis, so each value is scored alone. {BINS_NEED_AN_AXIS}")
    script = config.script or ("borzoi" if transform == "borzoi" else "baskerville")
    indels = config.indels or ("centre" if script == "borzoi" else "average")
    undone = f", after the {transform} transform is undone" if config.targets else ""
    notes.tell(f"The scores are those of {script}'s scripts{undone}.")
    scorer = Scorer(
        config.scores,
        output,
        _columns(table.tracks),
        Untransform(transform, table.tracks) if transform and config.targets else None,
        caller.length or dataset.record_schema.length or 0,
        bins,
        script,
        "average" if indels == "stitch" and bins == 1 else indels,
        dataset.contigs,
    )
    scorer.local = _local(scorer.columns, table, config, notes) if bins > 1 else []
    if (config.bin or 0) * bins > scorer.length:
        raise InputError(
            f"The model's {bins:,} bins of --bin {config.bin} would be longer than its input."
        )
    if config.genes and bins == 1:
        raise InputError(f"--genes needs bins, and {output} has none. {BINS_NEED_AN_AXIS}")
    if config.genes or scorer.local:
        scorer.width = _width(scorer, caller, settings.get("bin"), dataset)
        notes.tell(f"The model has {bins:,} bins of {scorer.width:,} bp, centred in its input.")
    if config.genes:
        scorer.genes = Genes.read(config.genes, dataset.contigs, notes)
        firsts = scorer.first_bin(variants["position"], deleted(variants))
        ends = firsts + bins * scorer.width
        scorer.gene_slots = scorer.genes.most_within(variants["chrom"], firsts, ends)
        if not scorer.gene_slots:
            notes.warn("no-genes", f"No gene of {config.genes} lies in the bins of any variant.")
            scorer.gene_slots = 1
    return scorer


def _numbered(output: str, count: int) -> TargetsTable:
    """Returns a table that only numbers an output's tracks."""
    specs = (
        TrackSpec(identifier=f"{output}:{at}", file="", sum_stat="sum", strand_pair=at)
        for at in range(count)
    )
    return TargetsTable(tuple(specs), ({},) * count)


def _only_transform(table: TargetsTable, config: PredictConfig) -> str:
    """Returns the transform of a table that has nothing to undo, or that fits only one."""
    statistics = {track.sum_stat for track in table.tracks}
    fitting = [name for name, each in TRANSFORMS.items() if statistics <= each.statistics.keys()]
    may_be_soft = config.clip == "soft" or not (config.clip or table.has_column("clip_soft"))
    is_squashed = any(
        track.clip_soft or (track.clip and may_be_soft) or track.sum_stat.endswith("_sqrt")
        for track in table.tracks
    )
    if len(fitting) > 1 and is_squashed:
        raise InputError(
            f"{config.targets} has clips or roots to undo, and does not say whose arithmetic made "
            "them. Give --transform borzoi for the published Borzoi, --transform basenji2 for "
            "Basenji2 and Enformer, or --transform baskerville for later models and for "
            "genobeam's default. Or give --targets the targets.txt of the dataset that the model "
            "was trained on."
        )
    return fitting[0] if len(fitting) == 1 else DEFAULT_TRANSFORM


def _check_statistics(table: TargetsTable, transform: str, config: PredictConfig) -> None:
    for track in table.tracks:
        if track.sum_stat not in TRANSFORMS[transform].statistics:
            raise InputError(
                f"{config.targets}: the sum_stat of {quote(track.identifier)} is "
                f"{quote(track.sum_stat)}, which the {transform} transform lacks. Correct it, or "
                "give --transform."
            )


def _narrowed(
    table: TargetsTable, chosen: Sequence[str], caller: Caller, output: str
) -> TargetsTable:
    """Applies --tracks. A pair is chosen by either strand, or by its joint name."""
    joint = {column.name: column.plus for column in _columns(table.tracks)}
    known = {track.identifier for track in table.tracks}
    named: list[int | str] = [name if name in known else joint.get(name, name) for name in chosen]
    asked = track_positions(table.tracks, named)
    pairs = (sorted((at, table.tracks[at].strand_pair)) for at in asked)  # order may tell strands
    places = list(dict.fromkeys(chain.from_iterable(pairs)))
    table = table.take(places)
    assert caller.kept is not None
    earlier = caller.kept[output]
    caller.kept[output] = np.array(places) if earlier is None else earlier[places]
    if caller.partners is not None:
        caller.partners[output] = np.array([track.strand_pair for track in table.tracks])
    return table


def _columns(tracks: Sequence[TrackSpec]) -> list[ScoredTrack]:
    columns = []
    for at, (track, strand) in enumerate(zip(tracks, strands_of(tracks), strict=True)):
        if strand == ".":
            columns.append(ScoredTrack(track.identifier, track.description, at, at))
        elif strand == "+":
            name = joint_name(track.identifier, tracks[track.strand_pair].identifier)
            columns.append(ScoredTrack(name, track.description, at, track.strand_pair))
    return columns


def _local(
    columns: list[ScoredTrack], table: TargetsTable, config: PredictConfig, notes: Notes
) -> list[int]:
    """Returns the columns whose `window` is `local`."""
    is_local = [
        any((name.lower(), cell.lower()) == ("window", "local") for name, cell in row.items())
        for row in table.cells
    ]
    for column in columns:
        if is_local[column.plus] != is_local[column.minus]:
            raise InputError(
                f"{config.targets}: the window of {quote(column.name)} is local on one strand "
                "only. Give both strands the same cell in the column window."
            )
    if local := [at for at, column in enumerate(columns) if is_local[column.plus]]:
        notes.tell(
            f"{counted(len(local), 'track')} with a local window: only the {LOCAL_WINDOW:,} bp "
            "around each variant are scored."
        )
    return local


def _width(scorer: Scorer, caller: Caller, stated: int | None, dataset: Manifest) -> int:
    """Returns the width of the model's bins: as stated, as it shows, or as a crop implies."""
    schema, bins, length = dataset.record_schema, scorer.bins, scorer.length
    if stated and stated * bins <= length:
        return stated
    spans = [(schema.length or 0) - 2 * schema.crop] if schema.crop else []
    implied = [span // bins for span in spans if span % bins == 0 and span <= length]
    for width in dict.fromkeys([*implied, length // bins]):
        if width and caller.has_bins_of(scorer.output, width, length, bins):
            return width
    if not implied:
        raise InputError(
            f"The width of the model's {bins:,} bins is unknown, and genes and local tracks need "
            "it. Give it with --bin."
        )
    return implied[0]
