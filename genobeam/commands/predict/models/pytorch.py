"""PyTorch models that are files: an export (.pt2), or TorchScript."""

from contextlib import suppress
from typing import Any

from genobeam import storage
from genobeam.commands.predict.models.base import (
    OUT_OF_MEMORY,
    CallFailed,
    Function,
    Loaded,
    Model,
    Tensor,
    named,
)
from genobeam.core.arrays import Array
from genobeam.errors import GenobeamError, InputError
from genobeam.records.tensorflow_setup import tensorflow


def library() -> Any:
    try:
        import torch
    except ImportError:
        raise InputError(
            "A PyTorch model needs the 'torch' extra. In genobeam's checkout, run: "
            "pip install '.[torch]'"
        ) from None
    return torch


def find_device(name: str | None) -> Any:
    torch = library()
    try:
        return torch.zeros(1, device=(name or "cpu").replace("gpu", "cuda")).device
    except (RuntimeError, AssertionError) as error:  # the second, in a build without CUDA
        reason = str(error).partition("\n")[0]
        raise InputError(f"--device {name}: PyTorch cannot use it here: {reason}") from None


def loaded(module: Any, device: Any, inputs: dict[str, Tensor] | None = None) -> Loaded:
    """Of a module that is on its device, and ready for inference."""
    torch = library()
    if inputs is None:
        weights = [each for each in module.parameters() if each.is_floating_point()]
        inputs = {"input": Tensor(_name(weights[0].dtype) if weights else "float32", None)}
    dtype = getattr(torch, next(iter(inputs.values())).dtype)

    def call(batch: Array) -> dict[str, Array]:
        try:
            with torch.inference_mode():
                results = named(module(torch.from_numpy(batch).to(device, dtype)))
        except (MemoryError, torch.cuda.OutOfMemoryError) as error:
            raise GenobeamError(OUT_OF_MEMORY) from error
        except Exception as error:  # the model's own code may raise anything
            if "can't allocate memory" in str(error):
                raise GenobeamError(OUT_OF_MEMORY) from error
            raise CallFailed(str(error).strip().rpartition("\n")[2] or repr(error)) from error
        return {
            name: (value.float() if value.is_floating_point() else value).cpu().numpy()
            for name, value in results.items()
            if torch.is_tensor(value)
        }

    return Loaded(
        {"forward": Function(inputs, {}, call)},
        lambda: [(name, tuple(each.shape)) for name, each in module.named_parameters()],
    )


class PyTorchModel(Model):
    def reserve_device(self) -> None:
        """Validation runs TensorFlow beside the model, and it would take all of a GPU's memory."""
        if self.device not in (None, "cpu"):
            with suppress(RuntimeError):  # it has started already, in a process that is not ours
                tensorflow().config.set_visible_devices([], "GPU")


class Script(PyTorchModel):
    def load(self) -> Loaded:
        device = find_device(self.device)
        with storage.open_read(self.path) as file:
            return loaded(library().jit.load(file, map_location=device).eval(), device)


class Export(PyTorchModel):
    def load(self) -> Loaded:
        device = find_device(self.device)
        from torch.export.passes import move_to_device_pass

        with storage.local_copy(self.path) as path:
            program = move_to_device_pass(library().export.load(path), device)
        inputs = {}
        for node in program.graph.nodes:
            if node.op == "placeholder" and node.name in program.graph_signature.user_inputs:
                example = node.meta["val"]
                shape = tuple(size if isinstance(size, int) else None for size in example.shape)
                inputs[node.name] = Tensor(_name(example.dtype), shape)
        return loaded(program.module(), device, inputs)


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
