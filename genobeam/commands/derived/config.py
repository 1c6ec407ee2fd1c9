"""The option that names the dataset to be read."""

from genobeam.options.groups import START
from genobeam.options.job import JobOptions
from genobeam.options.kinds import Path, option


class FromDatasetOptions(JobOptions):
    source: Path = option(
        ..., (START, "DATASET"), "A dataset that genobeam, Basenji or baskerville wrote.", "input"
    )
