"""Makes a labelled window of each interval, sequence or variant that a build is given."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from genobeam import limits
from genobeam.arrays import TEXT, Array, Ints
from genobeam.errors import InputError, Notes, counted, quote, some
from genobeam.inputs.bad_rows import PAST_END
from genobeam.inputs.bed import read_rows
from genobeam.inputs.bed_layout import ColumnOptions
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.inputs.genome import prepare, reader
from genobeam.inputs.label_table import Joined, join_labels
from genobeam.inputs.labels import Labels, read_labels, read_labels_with_gaps
from genobeam.inputs.rows import LabelledRows, RowOptions
from genobeam.inputs.sequences import SequenceRows, SequenceTable
from genobeam.inputs.text import TextFile
from genobeam.inputs.vcf import read_variants
from genobeam.options.build import BuildConfig
from genobeam.windows import placing
from genobeam.windows.windows import Drops, Origin, Windows

if TYPE_CHECKING:
    from genobeam.jobs.build import BuildJob


def given_windows(
    job: "BuildJob", contigs: Contigs, notes: Notes
) -> tuple[Windows, Labels | None, bool]:
    """Returns the windows, their labels, and whether the two strands' windows are mirrored."""
    config, mirrored = job.config, True
    rows: LabelledRows | None = None
    if config.intervals:
        windows, rows, mirrored = _from_intervals(config, contigs, notes)
    elif config.variants:
        file, options = _file(config, notes), RowOptions(**_row_options(config))
        rows = variants = read_variants(file, reader(job.fasta), contigs, notes, options)
        windows = placing.from_variants(variants, contigs, config.length, config.variant_index)
        if variants.splits is not None:
            windows = placing.with_splits(windows, variants.splits)
    elif job.fasta.columns is not None:
        windows, rows = _from_sequences(config, contigs, notes)
    else:
        windows = _from_records(config, contigs)
    windows, labels = _labelled(windows, rows, config, notes)
    if config.is_library and not config.variable_length:
        windows = _at_one_length(windows, job, notes)
    return windows, labels, mirrored


def is_fasta(file: InputFile) -> bool:
    """Whether --sequences names a FASTA, and not a table."""
    first = next(TextFile(file.path, file.encoding).blocks("replace"), b"")
    return re.match(rb"\s*(;.*\s*)*>", first) is not None


def usual_length(library: InputFile) -> int:
    """Returns the commonest length in a library, judging a table by its first rows."""
    if library.columns is None:
        lengths = prepare(library).contigs.lengths
    else:
        table = SequenceTable(library.path, library.encoding, library.columns)
        lengths = np.array(table.first_lengths() or [1])
    return int(np.clip(_commonest(lengths), 1, limits.WINDOW_LENGTH))


def _commonest(lengths: Ints) -> int:
    distinct, counts = np.unique(lengths, return_counts=True)
    return int(distinct[counts.argmax()])


def _file(config: BuildConfig, notes: Notes) -> TextFile:
    return TextFile(config.rows_path, config.text_encoding, notes)


def _row_options(config: BuildConfig) -> dict[str, Any]:
    """Returns the fields of `RowOptions`."""
    return {
        "columns": config.columns,
        "label_column": () if config.label_table else config.label_column,
        "one_based": config.one_based,
        "keep_missing": config.keep_missing,
        "skip_bad_rows": config.skip_bad_rows,
    }


def _from_intervals(
    config: BuildConfig, contigs: Contigs, notes: Notes
) -> tuple[Windows, LabelledRows, bool]:
    options = ColumnOptions(
        stranded=config.stranded,
        anchor=config.anchor,
        level=config.level if config.is_set("level") else None,
        where=config.where,
        **_row_options(config),
    )
    found = read_rows(_file(config, notes), contigs, notes, options)
    length = None if config.variable_length else config.length
    mirrored = config.mirror_strands or found.are_genes or config.anchor is not None
    windows = placing.from_rows(found, contigs, length, mirrored)
    if found.are_genes:
        sizes = contigs.lengths[found.contig]
        windows = windows.drop(found.anchor >= sizes if length else found.end > sizes, PAST_END)
    return windows, found, mirrored


def _from_sequences(
    config: BuildConfig, contigs: Contigs, notes: Notes
) -> tuple[Windows, LabelledRows]:
    """Returns each row of a table of sequences as a window of its own length."""
    path = config.rows_path
    table = SequenceRows(_file(config, notes), RowOptions(**_row_options(config)))
    table.read(notes)
    if table.measurements and not (config.label_column or config.label_table):
        notes.tell(
            f"The records have no labels, though {path} has numbers in column "
            f"{some(table.measurements)}. To store some, add them as in --label-column "
            f"{table.measurements[0]}."
        )
    found, contig = table.columns, contigs.numbers(table.columns["chrom"])
    origin = Origin(contig, np.zeros_like(contig), contigs.lengths[contig], found["line"])
    names = {"name": found["name"]} if "name" in found else {}
    windows = Windows.of(Drops(contigs, origin, table.bad.rows), origin.start, origin.end, names)
    if "split" in found:
        windows = placing.with_splits(windows, found["split"])
    return windows, LabelledRows(
        path, found["line"], labels=table.labels, may_group_with_points=table.may_group_with_points
    )


def _from_records(config: BuildConfig, contigs: Contigs) -> Windows:
    """Returns each record of the FASTA as a window. Those of a library have their names."""
    if config.label_column and not config.label_table:
        raise InputError(
            f"{config.rows_path} is a FASTA, which has no columns. For labels, give --label-table."
        )
    windows = placing.whole_contigs(contigs)
    if not config.is_library:
        return windows
    return replace(windows, features={"name": np.array(contigs.names, TEXT)})


def _at_one_length(windows: Windows, job: "BuildJob", notes: Notes) -> Windows:
    """Centres a window of --length on each whole sequence, or checks that they have one length."""
    path, length = job.config.rows_path, job.config.length
    windows = placing.check_lengths(windows, path) if job.has_own_length else windows
    sizes = windows.end - windows.start
    if job.has_own_length and (sizes != length).any():
        odd, lines = int(np.argmax(sizes != _commonest(sizes))), windows.drops.origin.line
        row = windows.origin[odd]
        place = quote(windows.contigs.names[row]) if lines is None else f"line {lines[row]}"
        raise InputError(
            f"The sequences of {path} have from {min(sizes.min(), length):,} to "
            f"{max(sizes.max(), length):,} bases ({place} has {sizes[odd]:,}). Give --length "
            f"{sizes.max()} to pad them with N on both sides, a shorter --length to cut them, or "
            "--variable-length to store each as it is."
        )
    if count := int((sizes > length).sum()):
        notes.tell(f"Cut {counted(count, 'sequence')} to the middle {length:,} bases.")
    start = sizes // 2 - length // 2
    return replace(windows, start=start, end=start + length)


def _labelled(
    windows: Windows, rows: LabelledRows | None, config: BuildConfig, notes: Notes
) -> tuple[Windows, Labels | None]:
    """Gives the windows the labels of their rows, or those of --label-table."""
    if config.label_table:
        windows, rows = _joined(windows, config.label_table, config, notes)
    if rows is None or not rows.labels:
        return windows, None
    read = read_labels_with_gaps if config.keep_missing else read_labels
    labels = read(rows, notes, config.label_type)
    assert labels is not None
    masks = {} if labels.mask is None else {"label_mask": labels.mask}
    return replace(windows, features=windows.features | {"label": labels.values} | masks), labels


def _joined(
    windows: Windows, path: str, config: BuildConfig, notes: Notes
) -> tuple[Windows, Joined]:
    """Finds the windows' names in --label-table, and takes any splits from it."""
    if "name" not in windows.features:
        raise InputError(
            f"--label-table joins by name, and {config.rows_path} has no names. Give their column "
            "with --columns name=NUMBER."
        )
    names = windows.features["name"].tolist()
    with_splits = "split=none" not in config.columns
    joined = join_labels(path, names, config.label_column, config.text_encoding, notes, with_splits)
    if windows.split_names and joined.splits is not None:
        _check_splits_agree(windows.take(joined.is_matched), joined, joined.splits, config)
    elif joined.splits is not None:  # a row that the table lacks has no split, so cannot be kept
        windows = placing.with_splits(windows.drop(~joined.is_matched, "no label"), joined.splits)
        joined = replace(joined, is_matched=np.ones(len(windows), bool))
    if config.keep_missing:
        return windows, joined
    if not joined.is_matched.all():
        notes.tell("Rows with no labels are dropped. To keep them with a mask, add --keep-missing.")
    joined.check_has_no_gaps()
    return windows.drop(~joined.is_matched, "no label"), joined


def _check_splits_agree(
    matched: Windows, joined: Joined, splits: Array, config: BuildConfig
) -> None:
    own = np.array(matched.split_names, TEXT)[matched.split]
    if len(differing := np.flatnonzero(own != splits)):
        at = differing[0]
        raise InputError(
            f"{joined.path}, line {joined.line[at]}: {quote(matched.features['name'][at])} is in "
            f"{splits[at]}, but {config.rows_path} puts it in {own[at]} "
            f"({counted(len(differing), 'such row')}). Remove one of the two columns of splits."
        )
