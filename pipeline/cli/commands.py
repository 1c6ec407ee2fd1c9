"""What each command does."""

import argparse
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, get_args

from genobeam import storage
from genobeam.dataset import layout
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, ValidationError, counted, quote, sized, some
from genobeam.inputs.files import changes_blamed
from genobeam.jobs import commands
from genobeam.jobs.commands import COMMANDS, INPUTS
from genobeam.jobs.launch import Launch
from genobeam.jobs.validate import Validation, failure
from genobeam.options.build import Preset
from genobeam.options.groups import JobOptions, LeakageOptions
from genobeam.options.job_file import configured
from genobeam.options.kinds import flag
from genobeam.pipeline import api
from genobeam.pipeline.cli import describe
from genobeam.pipeline.cli.terminal import Terminal
from genobeam.pipeline.runners import choose, usable_cores
from genobeam.report import across, findings
from genobeam.report.bases import Distance
from genobeam.report.summary import Comparison, Summary, survey
from genobeam.storage import cache
from genobeam.windows.homology.search import Thresholds

Arguments = argparse.Namespace


def write(arguments: Arguments, terminal: Terminal) -> None:
    """Runs build, convert or predict."""
    if arguments.command != "build" and not hasattr(arguments, "source"):
        raise InputError(f"Name the dataset: genobeam {arguments.command} DATASET --out DIR")
    outcome = api.run(_config(arguments.command, arguments), arguments.beam_flags, terminal)
    more: tuple[dict[str, Any], describe.Lines] = {}, []
    if arguments.command == "predict" and outcome.status not in ("submitted", "prepared"):
        more = describe.results(outcome.folder, outcome.manifest)
    terminal.result(*describe.outcome(outcome, *more))


def predict(arguments: Arguments, terminal: Terminal) -> None:
    """Runs a model over a dataset, or only describes the model."""
    if arguments.describe is None:
        write(arguments, terminal)
    elif not hasattr(arguments, "model"):
        raise InputError("--describe needs --model.")
    else:
        terminal.result(
            *describe.description(storage.absolute(arguments.model), arguments.describe)
        )


@cache.in_use()
def plan(arguments: Arguments, terminal: Terminal) -> None:
    """Checks a build's inputs, and says what it would make."""
    config = _config("build", arguments)
    runner = choose(config, arguments.beam_flags)
    job = commands.resolve(config, terminal.notes)
    runner.check_paths([file.path for file in job.inputs.values()])
    if runner.notice:
        terminal.notes.tell(runner.notice)
    if config.out is not None:
        launch = Launch(job, terminal.notes)
        try:
            launch.finished()
        except (InputError, ValidationError) as error:
            terminal.notes.warn("output-in-the-way", f"A build would stop at its output. {error}")
    with changes_blamed(job.inputs.values()):
        planned = commands.plan(job, terminal.notes)
    manifest, size, shards = planned.manifest, planned.estimated_bytes(), len(planned.shards)
    terminal.notes.warnings |= manifest.coded_warnings
    content = {"status": "planned", **describe.facts(manifest)}
    content |= {"shards": shards, "estimated_bytes": size}
    lines = [
        *describe.overview(manifest),
        describe.storage_line(manifest, shards, f"about {sized(size)}"),
    ]
    if folders := planned.source.scratch_folders:
        planned.source.schedule(config.workers or usable_cores())
        content["scratch_bytes"] = scratch = sum(task.bytes for task in planned.source.tasks())
        lines.append(("Scratch", f"{sized(scratch)} of binned tracks to write in {some(folders)}"))
    terminal.result(
        content, f"The inputs passed every check. The dataset would be:\n{describe.table(lines)}"
    )


def demo(arguments: Arguments, terminal: Terminal) -> None:
    """Simulates some inputs, and builds a dataset of them."""
    from genobeam.demo import simulate

    folder = storage.join(storage.absolute(arguments.out), "inputs")
    terminal.say(f"Simulating a genome, labels and tracks in {describe.short(folder)}")
    files = {storage.join(folder, name): content for name, content in simulate().items()}
    for path, content in files.items():
        if storage.exists(path) and storage.read(path) != content:
            raise InputError(f"{path} is not the demo's file. Move it, or choose another --out.")
    for path, content in files.items():
        if not storage.exists(path):
            storage.write(path, content)
    arguments.command, arguments.job = "build", storage.join(folder, "job.yaml")
    write(arguments, terminal)


def validate(arguments: Arguments, terminal: Terminal) -> None:
    """Reads every record of a dataset, and checks it."""
    dataset = _open(arguments, terminal)
    manifest = dataset.manifest
    moved = {name: path for name in INPUTS if (path := getattr(arguments, name))}
    if moved and not arguments.deep:
        raise InputError(f"{flag(next(iter(moved)))} has no effect without --deep.")
    validation = Validation(dataset, arguments.deep, moved)
    records, shards = sum(manifest.splits.values()), len(manifest.shards)
    if validation.track_work:
        terminal.expect("bin", validation.track_work)
        validation.work_ahead(usable_cores(), partial(terminal.advance, "bin"))
    terminal.expect("validate", records)
    check = partial(validation.shard_problems, advance=partial(terminal.advance, "validate"))
    pool = ThreadPoolExecutor(usable_cores())
    try:
        problems = [*validation.file_problems, *chain(*pool.map(check, range(shards)))]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if problems:
        raise failure(describe.short(dataset.folder), problems)
    content = {"status": "valid", "out": dataset.folder, "deep": arguments.deep, "shards": shards}
    text = f"{describe.short(dataset.folder)} is valid: {counted(records, 'record')} in "
    text += counted(shards, "shard")
    text += ", each computed again from the inputs." if arguments.deep else "."
    if arguments.deep and validation.has_users_features:
        text += " Your own features were checked, but not made again."
    terminal.result(content | describe.facts(manifest), text)


def inspect(arguments: Arguments, terminal: Terminal) -> None:
    """Shows a dataset's manifest, or one of its records."""
    dataset = _open(arguments, terminal)
    manifest = dataset.manifest
    if arguments.record is None:
        content = manifest.model_dump(mode="json", by_alias=True)
        text = f"{describe.short(dataset.folder)}\n{describe.inspection(manifest)}"
        terminal.result({"out": dataset.folder, **content}, text)
        return
    if not (asked := re.fullmatch(r"(\w+):([0-9]{1,12})", arguments.record)):
        raise InputError(
            f"--record takes a split and a number, as train:17, not {quote(arguments.record)}."
        )
    numbers, index = dataset.numbers(asked[1]), int(asked[2])
    if index >= len(numbers):
        raise InputError(f"{asked[1]} has {counted(len(numbers), 'record')}, numbered from 0.")
    (found,) = dataset.records(numbers[index : index + 1])
    terminal.result(*describe.record(found, manifest))


def show_cache(arguments: Arguments, terminal: Terminal) -> None:
    """Shows the size of the cache, and clears it if asked."""
    sizes = cache.sizes()
    if arguments.clear:
        cache.clear()
    lines = describe.table([(part, sized(size)) for part, size in sizes.items()])
    text = f"{'Cleared' if arguments.clear else 'The cache is'} {cache.root()}\n{lines}"
    terminal.result({"path": cache.root(), "bytes": sizes, "cleared": arguments.clear}, text)


def _config(command: str, arguments: Arguments) -> JobOptions:
    kind = COMMANDS[command].options
    given = {name: value for name, value in vars(arguments).items() if name in kind.model_fields}
    return configured(kind, getattr(arguments, "job", None) or None, given)


def _open(arguments: Arguments, terminal: Terminal) -> StoredDataset:
    dataset = StoredDataset.open(storage.absolute(arguments.dataset))
    terminal.notes.warnings |= dataset.manifest.coded_warnings
    return dataset


_SPLITS_SHOWN = 12


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of `report`."""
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


def run_report(arguments: Arguments, terminal: Terminal) -> None:
    """Writes a dataset's report, and compares the dataset with another if asked."""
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
            against, warnings = (
                replace(against, copies=copies),
                warnings | dict.fromkeys(copies.warnings, "near-copies"),
            )
    terminal.notes.warnings |= warnings
    _check_writable(out)
    try:
        storage.write(out, page.render(summary, list(warnings), against))
    except OSError as error:
        raise _unwritable(out, error.strerror or str(error)) from None
    content: dict[str, Any] = {"status": "reported", "report": out, "out": dataset.folder}
    content |= {"warnings": list(warnings), "warning_codes": list(warnings.values())}
    title = f"Wrote {describe.short(out)}, with {counted(len(warnings), 'warning')}."
    lines = _lines(summary, against)
    terminal.result(
        content | _facts(summary, against), f"{title}\n{describe.table(lines)}" if lines else title
    )


def _thresholds(arguments: argparse.Namespace) -> Thresholds:
    """Reads and checks the thresholds of a near-copy, as `build` does."""
    values = {name: getattr(arguments, name) for name in ("homology_length", "homology_identity")}
    given = {name: value for name, value in values.items() if value is not None}
    if given and arguments.against is None:
        raise InputError(f"{flag(min(given))} has no effect without --against.")
    config = LeakageOptions(**given)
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
    total = sum(dataset.manifest.splits.values())
    terminal.say(f"Reading {counted(total, 'record')} of {describe.short(dataset.folder)}")
    terminal.expect("read", total)
    summary = survey(dataset, usable_cores(), partial(terminal.advance, "read"))
    terminal.stop_progress()
    return summary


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


_SHOWN = 20


def add_targets_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of `targets`."""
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


def run_targets(arguments: Arguments, terminal: Terminal) -> None:
    """Writes a targets table for some track files."""
    from genobeam.jobs.propose_targets import write_table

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
