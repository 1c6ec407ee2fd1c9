"""What decides how --intervals is read, besides its content and the options."""

import hashlib
from collections.abc import Callable

from genobeam.commands.build import intervals
from genobeam.commands.build.config import BuildConfig
from genobeam.commands.planner import Decision
from genobeam.dataset import layout
from genobeam.dataset.manifest import Manifest
from genobeam.inputs import bed
from genobeam.jobs.plan import Plan


def of_intervals(config: BuildConfig, plan: Callable[[], Plan]) -> dict[str, Decision]:
    """`plan` is called only to judge a dataset from the first release that may be wrong."""

    def has_the_same_windows(old: Manifest) -> bool:
        content = b"".join(plan().side_files[layout.SEQUENCES]())
        hashes = {info.file: info.sha256 for info in old.files}
        return hashes.get(layout.SEQUENCES) == hashlib.sha256(content).hexdigest()

    def has_the_same_labels(old: Manifest) -> bool:
        """Labels that were rounded or merged in silence are now refused by the plan."""
        if old.record_schema.features["label"].type == "float":
            plan()
        return True

    decisions = {}
    if config.intervals and not (config.variable_length or intervals.has_genes(config)):
        labels = () if config.label_table else config.label_column
        columns = intervals.bed_columns(config)
        summits = bed.find_summits(config.intervals, labels, columns, config.text_encoding)
        if not summits.are_plain:
            decisions["the centre of each row"] = Decision(str(summits), has_the_same_windows)
    if config.label_column:
        decisions["each label"] = Decision(None, has_the_same_labels)
    return decisions
