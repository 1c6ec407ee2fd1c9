"""The `targets` command."""

import argparse
from typing import get_args

from genobeam import storage
from genobeam.commands.build.config import Preset
from genobeam.errors import counted
from genobeam.pipeline.cli import describe
from genobeam.pipeline.cli.terminal import Terminal

_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILES", help="Track files, folders of them, or patterns."
    )
    parser.add_argument("--out", required=True, metavar="TABLE", help="The table to write.")
    parser.add_argument(
        "--preset",
        metavar="NAME",
        help="The preset that you will build with, which decides the bins and the arithmetic. "
        f"The choices are {', '.join(get_args(Preset))}.",
    )
    parser.add_argument(
        "--metadata",
        metavar="TSV",
        help="ENCODE's metadata.tsv, which gives each file's assay, sample and strand.",
    )
    parser.add_argument("--overwrite", action="store_true", help="Replace an existing table.")


def run(arguments: argparse.Namespace, terminal: Terminal) -> None:
    from genobeam.commands.targets.writer import write_table

    files, out = list(map(storage.absolute, arguments.files)), storage.absolute(arguments.out)
    metadata = arguments.metadata and storage.absolute(arguments.metadata)
    table = write_table(files, out, arguments.preset, metadata, arguments.overwrite, terminal.notes)
    lines, rows = [], []
    for track, cells in zip(table.tracks, table.cells, strict=True):
        numbers = {name: getattr(track, name) for name in ("scale", "clip_soft", "clip")}
        stated = [f"{name} {value:g}" for name, value in numbers.items() if value is not None]
        lines += [(track.identifier, ", ".join([track.sum_stat, *stated])), ("", cells["reason"])]
        rows.append(track.model_dump(mode="json") | {"reason": cells["reason"]})
    text = [f"Wrote {counted(len(rows), 'track')} to {describe.short(out)}."]
    text.append(describe.table(lines[: 2 * _SHOWN]))
    if len(rows) > _SHOWN:
        text.append(f"The table's reason column explains the other {len(rows) - _SHOWN:,}.")
    preset = f", with --preset {arguments.preset}" if arguments.preset else ""
    text.append(f"Check the numbers, and then give the table to --targets{preset}.")
    terminal.result({"out": out, "tracks": rows}, "\n".join(text))
