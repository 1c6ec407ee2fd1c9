"""Calls of a TensorFlow function, on the chosen device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from genobeam.commands.predict.models.base import OUT_OF_MEMORY, CallFailed, Function, Tensor, named
from genobeam.core.arrays import Array
from genobeam.errors import GenobeamError, InputError
from genobeam.records.tensorflow_setup import tensorflow


def on_device(device: str | None) -> AbstractContextManager[object]:
    """With none chosen, TensorFlow takes a GPU if it has one."""
    if device is None:
        return nullcontext()
    kind, _, number = device.partition(":")
    name = f"/device:{'CPU' if kind == 'cpu' else 'GPU'}:{int(number or 0)}"
    if name not in (found := [each.name for each in tensorflow().config.list_logical_devices()]):
        raise InputError(f"--device {device}: TensorFlow has only {', '.join(found)} here.")
    context: AbstractContextManager[object] = tensorflow().device(name)
    return context


def function_of(trace: Any, call: Callable[[str, Any], Any], device: str | None) -> Function:
    """`trace` states the inputs and outputs. `call` takes the one input's name and value."""
    tf = tensorflow()
    specs = tf.nest.flatten(trace.structured_input_signature)
    inputs = {s.name or "input": _tensor(s) for s in specs if isinstance(s, tf.TensorSpec)}
    outputs = {name: _tensor(spec) for name, spec in named(trace.structured_outputs).items()}

    def run(batch: Array) -> dict[str, Array]:
        ((name, spec),) = inputs.items()
        try:
            with on_device(device):
                results = named(call(name, tf.cast(batch, spec.dtype)))
        except tf.errors.ResourceExhaustedError as error:
            raise GenobeamError(OUT_OF_MEMORY) from error
        except tf.errors.OpError as error:
            lines = [
                text for text in error.message.splitlines() if text.strip() and "[[" not in text
            ]
            raise CallFailed("".join(lines[-1:])) from error
        return {name: np.asarray(value) for name, value in results.items()}

    return Function(inputs, outputs, run)


def _tensor(spec: Any) -> Tensor:
    return Tensor(spec.dtype.name, None if spec.shape.rank is None else tuple(spec.shape.as_list()))
