"""The `report` command. It imports what draws the page only once it runs."""

import argparse
import os
import time
from dataclasses import replace
from typing import Any

from genobeam import storage
from genobeam.commands.build.config import BuildConfig
from genobeam.dataset import layout
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, counted
from genobeam.options.kinds import flag
from genobeam.pipeline.cli import describe
from genobeam.pipeline.cli.terminal import Terminal
from genobeam.pipeline.runners.runner import usable_cores
from genobeam.report import across, findings
from genobeam.report.distance import Distance
from genobeam.report.summary import Comparison, Summary
from genobeam.report.survey import survey
from genobeam.windows.homology.search import Thresholds

_LINE_SECONDS = 10
_SPLITS_SHOWN = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DIR", help="The dataset's folder.")
    parser.add_argument("--against", metavar="OTHER", help="Compare it with another dataset.")
    parser.add_argument(
        "--homology-length",
        metavar="BP",
        help="With --against, the length of the shortest near-copy to look for.",
    )
    parser.add_argument(
        "--homology-identity",
        metavar="F",
        help="With --against, the lowest identity that counts as a near-copy.",
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="The page to write. The default is report.html in the dataset.",
    )


def run(arguments: argparse.Namespace, terminal: Terminal) -> None:
    from genobeam.report import page

    thresholds = _thresholds(arguments)
    dataset = StoredDataset.open(storage.absolute(arguments.dataset))
    other = None
    if arguments.against is not None:
        other = StoredDataset.open(storage.absolute(arguments.against))
    out = dataset.path(layout.REPORT) if arguments.out is None else storage.absolute(arguments.out)
    _check_writable(out)
    summary, against = _survey(dataset, terminal), None
    warnings = findings.warnings(summary)
    if other is not None:
        against = Comparison.of(summary, _survey(other, terminal), os.path.basename(other.folder))
        if dataset.schema.sequences and other.schema.sequences:
            terminal.say("Looking for near-copies between the two")
            copies = across.audit(dataset, other, against.name, thresholds)
            against, warnings = replace(against, copies=copies), warnings + copies.warnings
    for warning in warnings:
        terminal.notes.warn(warning)
    _check_writable(out)
    try:
        storage.write(out, page.render(summary, warnings, against))
    except OSError as error:
        raise _unwritable(out, error.strerror or str(error)) from None
    content = {"status": "reported", "report": out, "out": dataset.folder, "warnings": warnings}
    title = f"Wrote {describe.short(out)}, with {counted(len(warnings), 'warning')}."
    lines = _lines(summary, against)
    terminal.result(
        content | _facts(summary, against), f"{title}\n{describe.table(lines)}" if lines else title
    )


def _thresholds(arguments: argparse.Namespace) -> Thresholds:
    """They are read and checked as those of `build` are."""
    values = {name: getattr(arguments, name) for name in ("homology_length", "homology_identity")}
    given = {name: value for name, value in values.items() if value is not None}
    if given and arguments.against is None:
        raise InputError(f"{flag(min(given))} has no effect without --against.")
    config = BuildConfig(fasta=arguments.dataset, variable_length=True, **given)
    return Thresholds(config.homology_length, config.homology_identity)


def _check_writable(out: str) -> None:
    if layout.is_foreign_report(out):
        raise InputError(
            f"{out} is not a report that genobeam wrote, so it will not be replaced. "
            "Move it, or name another file with --out."
        )
    if not storage.is_remote(out):
        folder = storage.parent(out)
        while not os.path.exists(folder):
            folder = storage.parent(folder)
        if not os.path.isdir(folder):
            raise _unwritable(out, f"{folder} is not a folder")
        if not os.access(folder, os.W_OK):
            raise _unwritable(out, "the folder is read-only")


def _unwritable(out: str, reason: str) -> InputError:
    return InputError(f"{out} cannot be written: {reason}. Name another file with --out.")


def _survey(dataset: StoredDataset, terminal: Terminal) -> Summary:
    total, done, said_at = sum(dataset.manifest.splits.values()), 0, time.monotonic()
    terminal.say(f"Reading {counted(total, 'record')} of {describe.short(dataset.folder)}")

    def advance(records: int) -> None:
        nonlocal done, said_at
        done += records
        if time.monotonic() - said_at > _LINE_SECONDS:
            said_at = time.monotonic()
            terminal.say(f"Reading: {done / total:.0%} ({done:,} of {total:,})")

    return survey(dataset, usable_cores(), advance)


def _facts(summary: Summary, against: Comparison | None) -> dict[str, Any]:
    leaks = summary.leakage
    facts: dict[str, Any] = {
        "splits": summary.manifest.splits,
        "leakage": None if leaks is None else [leak.model_dump() for leak in leaks],
        "reference": summary.reference,
        "distances": {split: d and d._asdict() for split, d in summary.distances.items()},
    }
    facts["homology"] = summary.manifest.homology and summary.manifest.homology.model_dump()
    if against is not None and against.copies is not None:
        facts["homology_against"] = [shared._asdict() for shared in against.copies.splits]
    if against is not None:
        facts["against"] = {p.split: p.distance and p.distance._asdict() for p in against.pairs}
    return facts


def _lines(summary: Summary, against: Comparison | None) -> describe.Lines:
    lines = [
        (f"{split} from {summary.reference}", _worded(found, summary.reference))
        for split, found in list(summary.distances.items())[:_SPLITS_SHOWN]
    ]
    if against and summary.samples and against.other.samples:
        lines += [
            (f"{split} from {theirs} of {against.name}", _worded(found, split))
            for split, theirs, found in against.pairs[:_SPLITS_SHOWN]
        ]
    if against and against.copies:
        texts = [
            f"{counted(windows, split + ' window')} with {other:,} of {theirs} of {against.name}"
            for split, theirs, windows, other in against.copies.splits[:_SPLITS_SHOWN]
        ]
        first, *more = texts or [f"none in {against.name}, for any held-out window"]
        lines += [("Near-copies", first), *(("", text) for text in more)]
    return lines


def _worded(found: Distance | None, halved: str) -> str:
    if found is None:
        return "too few windows for a distance"
    return (
        f"Fréchet distance {found.distance:.3g} (halves of {halved} differ by {found.baseline:.3g})"
    )
