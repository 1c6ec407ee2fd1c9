"""The options of a Python call, which gives them as a model, as a job file, or one by one."""

import os
from typing import Any, TypeVar

from genobeam import storage
from genobeam.options import job_file
from genobeam.options.kinds import Options

M = TypeVar("M", bound=Options)


def configured(
    model: type[M], given: M | str | os.PathLike[str] | None, overrides: dict[str, Any]
) -> M:
    if isinstance(given, Options):
        return given.changed(**overrides)
    from_file = {} if given is None else job_file.read(storage.absolute(given), model)
    return model(**from_file | overrides)
