"""A PyTorch model that a function returns, named as `module:function`."""

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import xxhash

from genobeam import storage
from genobeam.commands.predict.models import pytorch
from genobeam.commands.predict.models.base import Loaded
from genobeam.errors import InputError, quote
from genobeam.inputs.files import InputFile, identify

_NAME = re.compile(r"(?P<folder>.*)/(?P<module>[\w-]+(\.\w+)*?)(\.py)?:(?P<function>\w+)")
"""As an absolute path has it. The folder is searched for the module first."""


def names_a_function(path: str) -> bool:
    is_local = not storage.is_remote(path)
    return is_local and _NAME.fullmatch(path) is not None and not os.path.exists(path)


class FromFunction(pytorch.PyTorchModel):
    @classmethod
    def find(cls, path: str, device: str | None) -> Self:
        folder, module, _ = _parts(path)
        spec = None
        with _searching(folder), suppress(ModuleNotFoundError):
            spec = importlib.util.find_spec(module)
        if spec is None or spec.origin is None:
            raise InputError(f"There is no module {quote(module)}, in {folder} or installed.")
        return cls(path, (identify(spec.origin),), device)

    def inputs(self) -> dict[str, InputFile]:
        return {"model source": self.files[0]}

    def load(self) -> Loaded:
        """It is seeded, so that random weights are the same in every process."""
        torch, (folder, name, function) = pytorch.library(), _parts(self.path)
        device = pytorch.find_device(self.device)
        with _searching(folder), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            make = getattr(importlib.import_module(name), function)
            torch.default_generator.manual_seed(0)
            module = make()
        if not isinstance(module, torch.nn.Module):
            raise InputError(
                f"{name}:{function} returns {type(module).__name__}, and not a torch.nn.Module."
            )
        weights = _hash(module.state_dict())
        return pytorch.loaded(module.eval().to(device), device)._replace(weights=weights)


def _parts(path: str) -> tuple[str, str, str]:
    found = _NAME.fullmatch(path)
    assert found is not None
    return found["folder"] or "/", found["module"], found["function"]


@contextmanager
def _searching(folder: str) -> Iterator[None]:
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


def _hash(state: dict[str, Any]) -> str:
    torch, digest = pytorch.library(), xxhash.xxh3_64()
    for name, value in state.items():
        if torch.is_tensor(value):
            digest.update(name.encode())
            digest.update(value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()
