"""`genobeam.build`."""

import os
from collections.abc import Sequence
from typing import Any

from genobeam.commands.build.config import BuildConfig
from genobeam.commands.build.planner import BuildPlanner
from genobeam.core import installed
from genobeam.options.configure import configured
from genobeam.pipeline import driver
from genobeam.reading.dataset import Dataset
from genobeam.report import findings


def build(
    config: BuildConfig | str | os.PathLike[str] | None = None,
    *,
    beam_flags: Sequence[str] = (),
    **options: Any,
) -> Dataset:
    """Builds a dataset as `genobeam build` does, and opens it.

    Notices and warnings go to the `genobeam` logger, which shows them on standard error unless
    you have set up logging otherwise. So does what was dropped, even if the dataset is up to date.

    Args:
        config: The options, or the path of a YAML job file.
        beam_flags: Beam's own flags, such as `["--runner=FlinkRunner"]`.
        options: Named as the flags are, with underscores. They override `config`.

    Raises:
        InputError: If an input or an option is wrong.
        OutputBusyError: If another run holds the output.
        GenobeamError: If the run or its validation fails.

    Example:
        >>> tiles = genobeam.build(fasta="genobeam-demo/inputs/genome.fa", out="tiles", workers=1)
    """
    installed.require_pipeline()
    config = configured(BuildConfig, config, options)
    watcher = driver.Watcher()
    planner = BuildPlanner(config.changed(wait=True), watcher.notes)
    try:
        outcome = driver.run(planner, beam_flags, watcher)
        findings.tell(outcome.manifest, watcher.notes)
    finally:
        watcher.notes.log()
    return Dataset(outcome.folder)
