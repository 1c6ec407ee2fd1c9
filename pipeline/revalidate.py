"""Validates a finished dataset again."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

from genobeam.commands.planners import PLANNERS
from genobeam.core.notes import Notes
from genobeam.dataset.output import damage, strays
from genobeam.dataset.stored import StoredDataset
from genobeam.errors import InputError, ValidationError
from genobeam.jobs.job import rows_of
from genobeam.jobs.plan import Plan
from genobeam.jobs.source import Shard
from genobeam.validation.shards import validate_shard


def find_problems(
    dataset: StoredDataset, plan: Plan | None, workers: int, advance: Callable[[int], None]
) -> list[str]:
    """All that is wrong. With a `plan`, every record is also re-derived from the inputs."""
    manifest = dataset.manifest
    problems = [
        f"{dataset.path(info.file)} {problem}."
        for info in manifest.files
        if (problem := damage(dataset.path(info.file), info))
    ]
    rows = plan.rows if plan else {} if problems else dataset.coordinates
    if not dataset.is_basenji:
        problems += strays(dataset.folder, manifest)
    for split, count in manifest.splits.items():
        if count != (held := sum(s.records for s in manifest.shards if s.split == split)):
            problems.append(f"The manifest's shards hold {held:,} of {split}'s {count:,} records.")

    def validate(number: int) -> list[str]:
        info = manifest.shards[number]
        shard = Shard(info.split, number, firsts[number], info.records)
        known = rows_of(rows, shard)
        try:
            with ExitStack() as stack:
                check = None
                if plan is not None:
                    check = stack.enter_context(plan.source.checker(shard, known, deep=True))
                path = dataset.path(info.file)
                validate_shard(path, info, manifest, known, check=check, deep=True, advance=advance)
        except ValidationError as error:
            return [str(error)]
        return []

    firsts = [0, *accumulate(shard.records for shard in manifest.shards)]
    pool = ThreadPoolExecutor(workers)
    try:
        return problems + [p for found in pool.map(validate, range(len(firsts) - 1)) for p in found]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def plan_again(dataset: StoredDataset, moved: dict[str, str]) -> Plan:
    """The dataset's plan, from the inputs that its manifest names.

    Args:
        dataset: One that genobeam wrote.
        moved: The new paths of inputs, by option name.
    """
    manifest = dataset.manifest
    if manifest.command not in PLANNERS:
        raise InputError(f"--deep needs the inputs, which {dataset.folder} does not record.")
    model, planner_type = PLANNERS[manifest.command]
    options: dict[str, Any] = dict(manifest.options)
    for name in model.named("input"):
        if name in manifest.inputs:
            options[name] = moved.get(name) or manifest.inputs[name].path
    for name in moved.keys() - options.keys():
        raise InputError(f"{dataset.folder} was made without --{name}.")
    planner = planner_type(model(**options), Notes())
    try:
        identity = planner.identity
    except InputError as error:
        raise InputError(
            f"--deep needs the inputs. {error} If one has moved, give its flag."
        ) from None
    if identity.fingerprint != manifest.fingerprint:
        raise InputError(
            f"--deep needs the inputs as they were: {identity.changes_since(manifest)}."
        )
    return planner.plan()
