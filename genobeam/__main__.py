"""Starts the `genobeam` command, with the settings that must come before its imports."""

import os
from typing import NoReturn

from genobeam import imports


def start() -> NoReturn:
    """Imports the command, and runs it."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy starts its threads as it loads
    imports.own_process()
    with imports.without(()):  # hides nothing, but pauses the garbage collector
        from genobeam.pipeline.cli.main import run
    run()


if __name__ == "__main__":
    start()
