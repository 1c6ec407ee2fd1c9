"""Imports TensorFlow when it is first needed."""

import importlib
import os
import random
from functools import cache
from typing import Any

from genobeam.core import imports, installed

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"


@cache
def tensorflow() -> Any:
    """Quietly, unless the caller has chosen a level. TensorFlow reads it once, as it loads."""
    installed.require("tensorflow")
    state = random.getstate()
    importlib.import_module("rich.style")  # Keras imports it, and it draws a random number
    random.setstate(state)
    chosen = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, "2")
    try:
        with imports.without(imports.TENSORFLOW_EXTRAS):
            import tensorflow as tf
    finally:
        if not chosen:
            os.environ.pop(_LOG_LEVEL, None)

    return tf
