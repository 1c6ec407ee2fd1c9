"""Turns --intervals, which is a BED or a gene annotation, into labelled windows."""

from dataclasses import replace

import numpy as np

from genobeam.commands.build.config import BuildConfig
from genobeam.core.arrays import TEXT
from genobeam.core.notes import Notes
from genobeam.errors import InputError, counted
from genobeam.inputs import bed
from genobeam.inputs.bed import BedRows
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.label_table import join_labels
from genobeam.inputs.labels import Labels, read_labels, read_labels_with_gaps
from genobeam.inputs.other_formats import is_annotation
from genobeam.inputs.text import TextFile
from genobeam.options.kinds import flag
from genobeam.windows import anchors, rows
from genobeam.windows.windows import Windows


def has_genes(config: BuildConfig) -> bool:
    """With --columns for its start, an annotation is read as any table: a row for each line."""
    if config.intervals is None or any(item.startswith("start=") for item in config.columns):
        return False
    return is_annotation(TextFile(config.intervals, config.text_encoding))


def bed_columns(config: BuildConfig) -> tuple[str, ...]:
    """--columns, without summits where --anchor chooses something else."""
    if config.anchor in (None, "summit"):
        return config.columns
    return (*(item for item in config.columns if "summit=" not in item), "summit=none")


def read_windows(
    config: BuildConfig, contigs: Contigs, notes: Notes
) -> tuple[Windows, Labels | None]:
    path, is_genes = str(config.intervals), has_genes(config)
    found = (_gene_rows if is_genes else _bed_rows)(path, config, contigs, notes)
    if config.anchor == "summit" and not found.has_summits:
        raise InputError(
            f"--anchor summit: {path} has no summits. Give their column with --columns "
            "summit=NUMBER, or choose another anchor."
        )
    if config.anchor in anchors.ENDS:
        middles = anchors.twice_end(config.anchor, found.start, found.end, found.minus)
        found = replace(found, twice_centre=middles)
        notes.record(path, centre=f"the {config.anchor} of each row, by its strand")
    if not config.stranded and (count := int(found.minus.sum())):
        notes.tell(
            f"{path} has {counted(count, 'row')} on the minus strand, but every window is stored "
            "on the plus strand. To turn them with their rows, add --stranded."
        )
        found = replace(found, minus=np.zeros_like(found.minus))

    length = None if config.variable_length else config.length
    mirror = config.mirror_strands or is_genes or config.anchor is not None
    if length and not mirror:
        rows.recommend_mirroring(found, length, notes)
    windows = rows.from_rows(found, contigs, length, mirror)
    if config.label_table:
        windows, labels = _joined(windows, config.label_table, config, notes)
    else:
        labels = read_labels(found, notes, config.label_type)
    if labels:
        masks = {} if labels.mask is None else {"label_mask": labels.mask}
        windows = replace(windows, features=windows.features | {"label": labels.values} | masks)
    return windows, labels


def _bed_rows(path: str, config: BuildConfig, contigs: Contigs, notes: Notes) -> BedRows:
    for name in ("level", "where"):
        if config.is_set(name):
            raise InputError(f"{flag(name)} has no effect, since {path} is not read as genes.")
    strand_use = "--stranded" if config.stranded else ""
    if config.anchor in ("tss", "tes"):
        strand_use = strand_use or f"--anchor {config.anchor}"
    return bed.read_rows(
        path,
        contigs,
        notes,
        labels=() if config.label_table else config.label_column,
        stranded=bool(strand_use) or config.anchor in anchors.ENDS,
        skip_bad=config.skip_bad_rows,
        columns=bed_columns(config),
        one_based=config.one_based,
        encoding=config.text_encoding,
        strand_needed_by=strand_use,
    )


def _gene_rows(path: str, config: BuildConfig, contigs: Contigs, notes: Notes) -> BedRows:
    from genobeam.inputs.genes import read_genes

    if config.columns or config.one_based or (config.label_column and not config.label_table):
        raise InputError(
            f"{path} is read as genes, so --columns, --one-based and --label-column do not apply "
            "to it. For labels, give --label-table."
        )
    file = TextFile(path, config.text_encoding, notes)
    found = read_genes(file, contigs, notes, config.level, config.where, config.skip_bad_rows)
    line, contig, start, end = np.array(
        [(gene.line, gene.contig, gene.start, gene.end) for gene in found.genes], np.int64
    ).T
    strands = np.array([gene.strand for gene in found.genes])
    if config.anchor in anchors.ENDS and (count := int((strands == ".").sum())):
        notes.warn(f"{path}: {counted(count, config.level)} with no strand were taken as +.")
    names = {"name": np.array([gene.id for gene in found.genes], TEXT)}
    notes.record(path, centre="the midpoint")
    return BedRows(
        path, line, contig, start, end, start + end, strands == "-", names, {}, found.bad
    )


def _joined(
    windows: Windows, path: str, config: BuildConfig, notes: Notes
) -> tuple[Windows, Labels | None]:
    if "name" not in windows.features:
        raise InputError(
            f"--label-table joins by name, and {config.intervals} has no names. Give their column "
            "with --columns name=NUMBER."
        )
    names = windows.features["name"].tolist()
    joined = join_labels(path, names, config.label_column, config.text_encoding, notes)
    if config.keep_missing:
        return windows, read_labels_with_gaps(joined, notes, config.label_type)
    if not joined.is_matched.all():
        notes.tell("Rows with no labels are dropped. To keep them with a mask, add --keep-missing.")
    joined.check_has_no_gaps()
    return windows.drop(~joined.is_matched, "no label"), read_labels(
        joined, notes, config.label_type
    )
