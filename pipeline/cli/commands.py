"""What each command does."""

import argparse
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any

from genobeam import storage
from genobeam.commands.build import features
from genobeam.commands.launch import Launch
from genobeam.commands.planner import Planner
from genobeam.commands.planners import INPUTS, PLANNERS
from genobeam.commands.validate import Validation, failure
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, ValidationError, counted, quote, sized
from genobeam.inputs.files import changes_blamed
from genobeam.options.configure import configured
from genobeam.options.kinds import flag
from genobeam.pipeline import driver
from genobeam.pipeline.cli import describe, model
from genobeam.pipeline.cli.terminal import Terminal
from genobeam.pipeline.runners.choice import choose
from genobeam.pipeline.runners.runner import usable_cores
from genobeam.storage import cache

Arguments = argparse.Namespace


def write(arguments: Arguments, terminal: Terminal) -> None:
    """build, convert and predict."""
    if arguments.command != "build" and not hasattr(arguments, "source"):
        raise InputError(f"Name the dataset: genobeam {arguments.command} DATASET --out DIR")
    planner = _planner(arguments.command, arguments, terminal)
    outcome = driver.run(planner, arguments.beam_flags, terminal)
    more: tuple[dict[str, Any], describe.Lines] = {}, []
    if arguments.command == "predict" and outcome.status not in ("submitted", "prepared"):
        more = model.results(outcome.folder, outcome.manifest)
    terminal.result(*describe.outcome(outcome, *more))


def predict(arguments: Arguments, terminal: Terminal) -> None:
    if arguments.describe is None:
        write(arguments, terminal)
    elif not hasattr(arguments, "model"):
        raise InputError("--describe needs --model.")
    else:
        terminal.result(*model.description(storage.absolute(arguments.model), arguments.describe))


def plan(arguments: Arguments, terminal: Terminal) -> None:
    planner = _planner("build", arguments, terminal)
    runner = choose(planner.config, arguments.beam_flags)
    runner.check_paths([file.path for file in planner.inputs.values()])
    if runner.notice:
        terminal.notes.tell(runner.notice)
    if planner.config.out is not None:
        launch = Launch(planner)
        try:
            launch.finished()
        except (InputError, ValidationError) as error:
            terminal.notes.warn(f"A build would stop at its output. {error}")
    with changes_blamed(planner.inputs.values()):
        planned = planner.plan()
    manifest, size, shards = planned.manifest, planned.estimated_bytes(), len(planned.shards)
    for warning in manifest.warnings:
        terminal.notes.warn(warning)
    content = {"status": "planned", **describe.facts(manifest)}
    content |= {"shards": shards, "estimated_bytes": size}
    lines = [
        *describe.overview(manifest),
        describe.storage_line(manifest, shards, f"about {sized(size)}"),
    ]
    if (store := planned.source.store) is not None:
        store.schedule(planner.config.workers or usable_cores())
        content["scratch_bytes"] = scratch = store.bytes_to_write()
        lines.append(("Scratch", f"{sized(scratch)} of binned tracks to write in {store.root}"))
    terminal.result(
        content, f"The inputs passed every check. The dataset would be:\n{describe.table(lines)}"
    )


def demo(arguments: Arguments, terminal: Terminal) -> None:
    from genobeam.commands.demo.simulate import simulate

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
    if arguments.deep and features.were_made(manifest):
        text += " Your own features were checked, but not made again."
    terminal.result(content | describe.facts(manifest), text)


def inspect(arguments: Arguments, terminal: Terminal) -> None:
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
    sizes = cache.sizes()
    if arguments.clear:
        cache.clear()
    lines = describe.table([(part, sized(size)) for part, size in sizes.items()])
    text = f"{'Cleared' if arguments.clear else 'The cache is'} {cache.root()}\n{lines}"
    terminal.result({"path": cache.root(), "bytes": sizes, "cleared": arguments.clear}, text)


def _planner(command: str, arguments: Arguments, terminal: Terminal) -> Planner[Any]:
    kind, planner = PLANNERS[command]
    given = {name: value for name, value in vars(arguments).items() if name in kind.model_fields}
    config = configured(kind, getattr(arguments, "job", None) or None, given)
    return planner(config, terminal.notes)


def _open(arguments: Arguments, terminal: Terminal) -> StoredDataset:
    dataset = StoredDataset.open(storage.absolute(arguments.dataset))
    for warning in dataset.manifest.warnings:
        terminal.notes.warn(warning)
    return dataset
