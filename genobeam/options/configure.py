"""The options of a Python call, which gives them as a model, as a job file, or one by one."""

import os
from typing import Any, TypeVar

from genobeam import storage
from genobeam.options import job_file
from genobeam.options.job import CLUSTER_LISTS, key_of, pairs
from genobeam.options.kinds import Options

M = TypeVar("M", bound=Options)


def configured(
    model: type[M], given: M | str | os.PathLike[str] | None, overrides: dict[str, Any]
) -> M:
    if isinstance(given, Options):
        return given.changed(**overrides)
    from_file = {} if given is None else job_file.read(storage.absolute(given), model)
    values = from_file | overrides
    if "cluster_option" in from_file.keys() & overrides.keys():  # these add to the file's
        earlier, later = pairs(from_file["cluster_option"]), pairs(overrides["cluster_option"])
        replaced = set(map(key_of, later)).difference(CLUSTER_LISTS)
        values["cluster_option"] = [p for p in earlier if key_of(p) not in replaced] + later
    return model(**values)
