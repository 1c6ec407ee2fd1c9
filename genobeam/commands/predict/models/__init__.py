"""The kinds of model that `predict` runs. Each is a subclass of `Model`, chosen in `find_model`."""

import zipfile
from contextlib import suppress

from genobeam import storage
from genobeam.commands.predict.models.base import Model
from genobeam.commands.predict.models.keras_file import KerasFile
from genobeam.commands.predict.models.pytorch import Export, Script
from genobeam.commands.predict.models.pytorch_function import FromFunction, names_a_function
from genobeam.commands.predict.models.saved_model import GRAPH, SavedModel
from genobeam.errors import InputError
from genobeam.inputs.files import identify

_BY_MEMBER: dict[str, type[KerasFile | Export | Script]] = {
    "model.weights.h5": KerasFile,
    "archive_format": Export,
    "serialized_exported_program.json": Export,
    "constants.pkl": Script,
}
"""Each of these files is a zip archive, and is known by a name in it."""


def find_model(path: str, device: str | None = None) -> Model:
    """Loads nothing yet."""
    if names_a_function(path):
        return FromFunction.find(path, device)
    if not storage.exists(path) and not path.endswith((".keras", ".pt", ".pt2", ".pth")):
        return SavedModel.find(path, device)
    if path.endswith("/" + GRAPH):
        return SavedModel.find(storage.parent(path), device)
    file, members = identify(path), set()
    with suppress(zipfile.BadZipFile), storage.open_read(path) as opened:
        members = {name.rpartition("/")[2] for name in zipfile.ZipFile(opened).namelist()}
    for member, kind in _BY_MEMBER.items():
        if member in members:
            return kind(path, (file,), device)
    raise InputError(
        f"{path} is not a .keras file, a PyTorch export or a TorchScript file, or it is cut short. "
        "A file of weights, or a pickled model, is never loaded. Load it in your own code, and "
        "save it with torch.export.save(torch.export.export(model.eval(), (example,)), "
        "'model.pt2') or Keras's model.save('model.keras'). Or give --model module:function, for "
        "a function that returns the torch.nn.Module."
    )
