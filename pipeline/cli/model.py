"""`predict --describe`, and what `predict` adds to its summary."""

import fnmatch
import math
from typing import Any

import numpy as np

from genobeam import storage
from genobeam.commands.predict.models import find_model
from genobeam.commands.predict.scores.files import GENE_PARQUET, HDF5, PARQUET
from genobeam.commands.predict.tables import Correlations, TopClasses, VariantEffects
from genobeam.dataset.manifest import Manifest
from genobeam.errors import counted
from genobeam.pipeline.cli.describe import Lines, table

_TRACKS_SHOWN = 6


def description(path: str, pattern: str) -> tuple[dict[str, Any], str]:
    model = find_model(path).loaded
    signatures, text = {}, []
    for name, function in model.functions.items():
        sides = {"inputs": function.inputs, "outputs": function.outputs}
        signatures[name] = {
            side: {key: spec._asdict() for key, spec in specs.items()}
            for side, specs in sides.items()
        }
        lines = [
            (f"{side[:-1]} {k}", str(v)) for side, specs in sides.items() for k, v in specs.items()
        ]
        text += [f"Signature {name}", table(lines)]
    found = [
        (name, shape, math.prod(shape))
        for name, shape in model.variables()
        if pattern in name or fnmatch.fnmatchcase(name, pattern)
    ]
    total = sum(count for _, _, count in found)
    text.append(f"{counted(len(found), 'variable')}, with {counted(total, 'value')}")
    text += (
        [table([(name, f"{shape}  {count:,}") for name, shape, count in found])] if found else []
    )
    variables = [{"name": name, "shape": shape, "count": count} for name, shape, count in found]
    return {"signatures": signatures, "variables": variables, "values": total}, "\n".join(text)


def results(folder: str, manifest: Manifest) -> tuple[dict[str, Any], Lines]:
    """The stored outputs, the tables and the correlations."""
    features = manifest.record_schema.features
    shapes = [f"{name} {feature.shape}" for name, feature in features.items() if feature.is_array]
    files = {info.file for info in manifest.files}
    known = Correlations.file, TopClasses.file, VariantEffects.file, HDF5, PARQUET, GENE_PARQUET
    tables = [name for name in known if name in files]
    lines = [("Stored", ", ".join(shapes))]
    if tables:
        lines.append(("Tables", ", ".join(tables)))
    groups: dict[tuple[str, str], list[tuple[str, float]]] = {}
    if Correlations.file in files:
        for row in storage.read(storage.join(folder, Correlations.file)).decode().splitlines()[1:]:
            split, output, _, identifier, r = row.split("\t")
            groups.setdefault((split, output), []).append((identifier, float(r)))
    correlations: dict[str, dict[str, list[float | None]]] = {}
    for (split, output), tracks in groups.items():
        defined = [r for _, r in tracks if not math.isnan(r)]
        each = ", ".join(f"{name} {r:.3f}" for name, r in tracks[:_TRACKS_SHOWN])
        if len(tracks) > _TRACKS_SHOWN:
            each += ", ..."
        mean = f"mean {np.mean(defined):.3f}" if defined else "undefined"
        lines.append((f"Pearson, {split}", f"{output}: {mean} ({each})"))
        correlations.setdefault(split, {})[output] = [
            None if math.isnan(r) else r for _, r in tracks
        ]
    return {"tables": tables, "pearson": correlations}, lines
