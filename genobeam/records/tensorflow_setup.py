"""Imports TensorFlow when it is first needed."""

import os
from typing import Any


def tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import tensorflow as tf

    return tf
