"""Settles what is scored: the tracks, the bins and the genes."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from genobeam.commands.predict.calling import Caller
from genobeam.commands.predict.config import PredictConfig
from genobeam.commands.predict.outputs import BINS_NEED_AN_AXIS
from genobeam.commands.predict.scores.formulas import Untransform
from genobeam.commands.predict.scores.genes import Genes
from genobeam.commands.predict.scores.scorer import Column, Scorer
from genobeam.commands.track_planner import with_clip_rule
from genobeam.core.arrays import Array, Columns
from genobeam.core.notes import Notes
from genobeam.dataset.manifest import Manifest
from genobeam.errors import InputError, quote
from genobeam.tracks.strands import joint_name, strands_of
from genobeam.tracks.table import TargetsTable, track_positions
from genobeam.tracks.transforms import DEFAULT_TRANSFORM, TRANSFORMS, TrackSpec


def make_scorer(
    caller: Caller,
    config: PredictConfig,
    table: TargetsTable | None,
    dataset: Manifest,
    variants: Columns,
    sample: tuple[str, Array],
    notes: Notes,
) -> Scorer:
    """`sample` is the output's name and one prediction. --tracks narrows the caller too."""
    (output, predicted), stored = sample, dataset.record_schema.length or 0
    count = predicted.shape[-1] if predicted.ndim else 1
    transform = config.transform or dataset.options.get("transform") or DEFAULT_TRANSFORM
    if table is None:
        notes.tell("With no --targets, the predictions are scored as they are, and by number.")
        table = _numbered(output, count)
    else:
        table = _checked(table, transform, config, notes)
    if config.tracks and predicted.ndim:
        table = _narrowed(table, config.tracks, caller, output)
    if predicted.ndim == 1 and not config.targets:
        notes.tell(f"{output} has one axis, which is taken as tracks. {BINS_NEED_AN_AXIS}")
    bins, length = predicted.size // count, caller.length or stored
    scorer = Scorer(
        config.scores,
        output,
        _columns(table.tracks),
        Untransform(transform, table.tracks) if config.targets else None,
        length,
        caller.offset(stored),
        bins,
        length / bins,
        stitches=config.indels == "stitch" and bins > 1,
    )
    _settle_width(scorer, config, dataset, variants, notes)
    if config.genes:
        scorer.genes = Genes.read(config.genes, dataset.contigs, notes)
        firsts = scorer.first_bin(variants["start"])
        ends = firsts + round(bins * scorer.width)
        scorer.gene_slots = scorer.genes.most_within(variants["chrom"], firsts, ends)
        if not scorer.gene_slots:
            notes.warn(f"No gene of {config.genes} lies in the bins of any variant.")
            scorer.gene_slots = 1
    return scorer


def _numbered(output: str, count: int) -> TargetsTable:
    specs = (
        TrackSpec(identifier=f"{output}:{at}", file="", sum_stat="sum", strand_pair=at)
        for at in range(count)
    )
    return TargetsTable(tuple(specs), ({},) * count)


def _checked(
    table: TargetsTable, transform: str, config: PredictConfig, notes: Notes
) -> TargetsTable:
    for track in table.tracks:
        if track.sum_stat not in TRANSFORMS[transform].statistics:
            raise InputError(
                f"{config.targets}: the sum_stat of {quote(track.identifier)} is "
                f"{quote(track.sum_stat)}, which the {transform} transform lacks. Correct it, or "
                "give --transform."
            )
    notes.tell(f"Undoing the {transform} transform of the model's tracks; see --transform.")
    return with_clip_rule(table, transform, config.clip, notes)


def _narrowed(
    table: TargetsTable, chosen: Sequence[str], caller: Caller, output: str
) -> TargetsTable:
    """A pair is chosen by either strand, or by its joint name."""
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


def _columns(tracks: Sequence[TrackSpec]) -> list[Column]:
    columns = []
    for at, (track, strand) in enumerate(zip(tracks, strands_of(tracks), strict=True)):
        if strand == ".":
            columns.append(Column(track.identifier, track.description, at, at))
        elif strand == "+":
            name = joint_name(track.identifier, tracks[track.strand_pair].identifier)
            columns.append(Column(name, track.description, at, track.strand_pair))
    return columns


def _settle_width(
    scorer: Scorer, config: PredictConfig, dataset: Manifest, variants: Columns, notes: Notes
) -> None:
    """The bins are taken to lie in the middle of the model's input."""
    schema, bins = dataset.record_schema, scorer.bins
    span = (schema.length or 0) - 2 * schema.crop if schema.crop else scorer.length
    if config.bin and config.bin * bins > scorer.length:
        raise InputError(
            f"The model's {bins:,} bins of --bin {config.bin} would be longer than its input."
        )
    if config.bin or (span % bins == 0 and span <= scorer.length):
        scorer.width = config.bin or span // bins
        if bins > 1 and not config.bin:
            notes.tell(
                f"The model's {bins:,} bins are taken to be of {scorer.width:,} bp, in "
                "the middle of its input. If they are narrower, give --bin."
            )
        scorer.is_width_known = True
    elif config.genes:
        raise scorer.unknown_width()
    elif "position" in variants:
        scorer.check_can_stitch(variants)
