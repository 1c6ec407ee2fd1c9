"""Settles how a model takes a dataset's sequences."""

from genobeam.commands.predict.calling import Caller
from genobeam.commands.predict.config import PredictConfig
from genobeam.commands.predict.models.base import Model, Tensor
from genobeam.core.arrays import Array
from genobeam.core.notes import Notes
from genobeam.errors import InputError

_BATCH_BASES = 1 << 16
_LARGEST_BATCH = 64


def make_caller(
    model: Model, config: PredictConfig, stored: int | None, sample: Array, notes: Notes
) -> Caller:
    """`stored` is the dataset's length of window, and `sample` one of its one-hot sequences."""
    signature = model.choose(config.signature)
    inputs = model.loaded.functions[signature].inputs
    spec = next(iter(inputs.values()), Tensor("", ()))
    orders = [order for order in _orders(spec) if config.channels in (None, order)]
    if len(inputs) != 1 or not orders:
        takes = ", ".join(f"{name} as {spec}" for name, spec in inputs.items()) or "nothing"
        shapes = {"last": "(batch, length, 4)", "first": "(batch, 4, length)"}
        shape = shapes[config.channels] if config.channels else " or ".join(shapes.values())
        raise InputError(
            f"{signature} takes {takes}, but must take one input of shape {shape}. "
            "--describe lists the model's signatures."
        )
    fixed = (spec.shape or (None,))[0]
    callers = [
        Caller(model, signature, order == "first", _length(spec, order), fixed) for order in orders
    ]
    # A TensorFlow model that leaves the order open has always been given channels last.
    is_stated = len(callers) == 1 or bool(model.loaded.functions[signature].outputs)
    caller = callers[0] if is_stated else _by_trial(callers, sample)
    if caller.channels_first:
        notes.tell("The model takes channels first, as (batch, 4, length).")
    if caller.length not in (None, stored):
        if not config.fit:
            raise _misfit(caller, stored)
        notes.tell(f"Each sequence is centre-cropped, or padded with N, to {caller.length:,} bp.")
    caller.batch_size = _batch_size(caller, config.batch_size, stored)
    caller.weights = model.loaded.weights
    return caller


def _orders(spec: Tensor) -> list[str]:
    """Where an input may have its four channels."""
    if spec.shape is None:
        return ["last", "first"]
    if len(spec.shape) != 3 or spec.dtype == "string":
        return []
    axes = {"last": spec.shape[2], "first": spec.shape[1]}
    stated = [order for order, size in axes.items() if size == 4]
    return stated or [order for order, size in axes.items() if size is None]


def _length(spec: Tensor, order: str) -> int | None:
    return spec.shape[1 if order == "last" else 2] if spec.shape else None


def _by_trial(callers: list[Caller], sample: Array) -> Caller:
    working, failures = [], []
    for caller in callers:
        try:
            caller.call([caller.placed(sample)])
            working.append(caller)
        except InputError as error:
            failures.append(str(error))
    if not working:
        raise InputError("\n".join([*failures, "Check the length of window that it takes."]))
    if len(working) > 1:
        raise InputError(
            f"{callers[0].model.path} runs on both (batch, length, 4) and (batch, 4, length). Say "
            "which is right, with --channels last or --channels first."
        )
    return working[0]


def _misfit(caller: Caller, stored: int | None) -> InputError:
    fitting = [
        f"--signature {name}"
        for name, function in caller.model.loaded.functions.items()
        for spec in function.inputs.values()
        if len(function.inputs) == 1
        and any(_length(spec, order) in (None, stored) for order in _orders(spec)[:1])
    ]
    ways = [*fitting, "--fit, which centre-crops or pads with N"]
    ways.append(f"a dataset of --length {caller.length}")
    has = f"{stored:,}" if stored else "various lengths"
    return InputError(
        f"{caller.signature} takes {caller.length:,} bp, and the dataset has {has}. "
        f"Use {'; or '.join(ways)}."
    )


def _batch_size(caller: Caller, asked: int | None, stored: int | None) -> int:
    if caller.fixed_batch and asked not in (None, caller.fixed_batch):
        raise InputError(
            f"The model takes batches of {caller.fixed_batch}. Leave --batch-size out."
        )
    if not (length := caller.length or stored):
        return 1  # padding to a common length could change a prediction
    return caller.fixed_batch or asked or min(max(_BATCH_BASES // length, 1), _LARGEST_BATCH)
