"""What each command does."""

import argparse
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain

from genobeam import storage
from genobeam.cores import usable_cores
from genobeam.dataset import layout, pruning
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, ValidationError, counted, quote, sized
from genobeam.inputs.files import changes_blamed
from genobeam.jobs import commands
from genobeam.jobs.commands import COMMANDS, INPUTS
from genobeam.jobs.estimate import cluster_needs
from genobeam.jobs.staging import Launch
from genobeam.jobs.validate import Validation, failure
from genobeam.options.build import BuildConfig
from genobeam.options.groups import JobOptions, LeakageOptions
from genobeam.options.job_file import configured
from genobeam.options.kinds import flag
from genobeam.pipeline import api
from genobeam.pipeline.cli import describe, describe_versions
from genobeam.pipeline.cli.terminal import Terminal
from genobeam.pipeline.runners import choose
from genobeam.reading.records import ChosenRecords
from genobeam.report import across, findings
from genobeam.report.summary import Comparison, Summary, survey
from genobeam.storage import cache
from genobeam.windows.homology.search import Thresholds

Arguments = argparse.Namespace


def write(arguments: Arguments, terminal: Terminal) -> None:
    """Runs build, convert or predict."""
    if arguments.command != "build" and not hasattr(arguments, "source"):
        raise InputError(f"Name the dataset: genobeam {arguments.command} DATASET --out DIR")
    outcome = api.run(_config(arguments.command, arguments), arguments.beam_flags, terminal)
    terminal.result(*describe.outcome(outcome))


def predict(arguments: Arguments, terminal: Terminal) -> None:
    """Runs a model over a dataset, or only describes the model."""
    if arguments.describe is None:
        write(arguments, terminal)
    elif not hasattr(arguments, "model"):
        raise InputError("--describe needs --model.")
    else:
        terminal.result(*describe.model(storage.absolute(arguments.model), arguments.describe))


@cache.in_use()
def plan(arguments: Arguments, terminal: Terminal) -> None:
    """Checks a build's inputs, and says what it would make."""
    config = _config("build", arguments)
    assert isinstance(config, BuildConfig)
    runner = choose(config, arguments.beam_flags)
    job = commands.resolve(config, terminal.notes)
    runner.check_paths([file.path for file in job.inputs.values()])
    if runner.notice:
        terminal.notes.tell(runner.notice)
    launch, finished = None if config.out is None else Launch(job, terminal.notes), None
    if launch:
        try:
            finished = launch.finished()
        except (InputError, ValidationError) as error:
            terminal.notes.warn("output-in-the-way", f"A build would stop at its output. {error}")
        if finished:
            launch.check_publishable()
    with changes_blamed(job.inputs.values()):
        planned = commands.plan(job, terminal.notes)
    if launch:
        planned = launch.as_version(planned)
    terminal.notes.warnings |= planned.manifest.coded_warnings
    for warning in findings.dropped(planned.manifest, tiled=config.tiles):
        terminal.notes.warn("dropped", warning)
    needs = cluster_needs(planned, config, runner.workers) if runner.on_cluster else None
    if needs is None and planned.source.scratch_folders:
        planned = planned.scheduled(config.workers or usable_cores())
    terminal.result(*describe.plan(planned, needs))


def demo(arguments: Arguments, terminal: Terminal) -> None:
    """Simulates some inputs, and builds a dataset of them."""
    from genobeam.demo import simulate, simulate_genomes

    folder = storage.join(storage.absolute(arguments.out), "inputs")
    terminal.say(f"Simulating a genome, labels and tracks in {describe.short(folder)}")
    simulated = simulate() | simulate_genomes()
    files = {storage.join(folder, name): content for name, content in simulated.items()}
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
    terminal.result(content | describe.summary(manifest), text)


def inspect(arguments: Arguments, terminal: Terminal) -> None:
    """Shows a dataset's manifest, or one of its records."""
    dataset = _open(arguments, terminal)
    if arguments.record is None:
        terminal.result(*describe.inspection(dataset.folder, dataset.manifest))
        return
    if not (asked := re.fullmatch(r"(\w+):([0-9]{1,12})", arguments.record)):
        raise InputError(
            f"--record takes a split and a number, as train:17, not {quote(arguments.record)}."
        )
    stored = dataset.manifest.folds.get(asked[1], [asked[1]])
    chosen, index = ChosenRecords(list(map(dataset.numbers, stored))), int(asked[2])
    if index >= len(chosen):
        raise InputError(f"{asked[1]} has {counted(len(chosen), 'record')}, numbered from 0.")
    (found,) = dataset.records(chosen.covering(range(index, index + 1))[0])
    terminal.result(*describe.record(found, dataset.manifest))


def versions(arguments: Arguments, terminal: Terminal) -> None:
    """Lists the versions in a folder, after deleting the older ones if asked."""
    root, keep, deleted = storage.absolute(arguments.folder), arguments.keep, []
    if keep is not None:
        if not re.fullmatch("0*[1-9][0-9]{0,8}", keep):
            raise InputError(f"--keep takes a whole number from 1, not {quote(keep)}.")
        deleted = pruning.prune(root, int(keep), terminal.notes)
    terminal.result(*describe_versions.listing(root, pruning.list_versions(root), deleted))


def show_cache(arguments: Arguments, terminal: Terminal) -> None:
    """Shows the size of the cache, and clears it if asked."""
    sizes = cache.sizes()
    if arguments.clear:
        cache.clear()
    title = f"{'Cleared' if arguments.clear else 'The cache is'} {cache.root()}"
    text = describe.titled(title, [(part, sized(size)) for part, size in sizes.items()])
    terminal.result({"path": cache.root(), "bytes": sizes, "cleared": arguments.clear}, text)


def report(arguments: Arguments, terminal: Terminal) -> None:
    """Writes a dataset's report, and compares the dataset with another if asked."""
    from genobeam.report import page

    names = ("homology_length", "homology_identity")
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    if given and arguments.against is None:
        raise InputError(f"{flag(min(given))} has no effect without --against.")
    config = LeakageOptions(**given)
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
            thresholds = Thresholds(config.homology_length, config.homology_identity)
            copies = across.audit(dataset, other, against.name, thresholds)
            against = replace(against, copies=copies)
            warnings = warnings | dict.fromkeys(copies.warnings, "near-copies")
    terminal.notes.warnings |= warnings
    _check_writable(out)
    try:
        storage.write(out, page.render(summary, list(warnings), against))
    except OSError as error:
        raise _unwritable(out, error.strerror or str(error)) from None
    content, lines = describe.report(summary, against)
    content |= {"status": "reported", "report": out, "out": dataset.folder}
    content |= {"warnings": list(warnings), "warning_codes": list(warnings.values())}
    title = f"Wrote {describe.short(out)}, with {counted(len(warnings), 'warning')}."
    terminal.result(content, describe.titled(title, lines))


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


def targets(arguments: Arguments, terminal: Terminal) -> None:
    """Writes a targets table for some track files."""
    from genobeam.jobs.propose_targets import write_table

    files, out = list(map(storage.absolute, arguments.files)), storage.absolute(arguments.out)
    metadata = arguments.metadata and storage.absolute(arguments.metadata)
    table = write_table(files, out, arguments.preset, metadata, arguments.overwrite, terminal.notes)
    terminal.result(*describe.targets(table, out, arguments.preset))


def _config(command: str, arguments: Arguments) -> JobOptions:
    kind = COMMANDS[command].options
    given = {name: value for name, value in vars(arguments).items() if name in kind.model_fields}
    return configured(kind, getattr(arguments, "job", None) or None, given)


def _open(arguments: Arguments, terminal: Terminal) -> StoredDataset:
    dataset = StoredDataset.open(storage.absolute(arguments.dataset))
    terminal.notes.warnings |= dataset.manifest.coded_warnings
    return dataset
