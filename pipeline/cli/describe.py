"""Describes a dataset, a plan or a model, in words and as JSON."""

import fnmatch
import math
import os
from typing import Any

import numpy as np

from genobeam import storage
from genobeam.dataset.manifest import Manifest
from genobeam.errors import counted, sized, some
from genobeam.pipeline.api import Outcome
from genobeam.predict.models import find_model
from genobeam.predict.tables import (
    GENE_PARQUET,
    HDF5,
    PARQUET,
    Correlations,
    TopClasses,
    VariantEffects,
)
from genobeam.records.schema import Record, StoredFeature

Lines = list[tuple[str, str]]

_SHOWN_BASES = 60
_SHOWN_ITEMS = 6
_MANY_REPEATS = 0.2


def facts(manifest: Manifest) -> dict[str, Any]:
    """Returns the facts that --json gives of any dataset or plan."""
    schema = manifest.record_schema
    return {
        "fingerprint": manifest.fingerprint,
        "records": sum(manifest.splits.values()),
        "splits": manifest.splits,
        "folds": manifest.folds,
        "length": schema.length,
        "crop": schema.crop,
        "labelled_span": schema.length and schema.length - 2 * schema.crop,
        "bin": schema.bin,
        "bins": schema.bins,
        "tracks": len(manifest.tracks),
        "encoding": schema.encoding,
        "container": manifest.container,
        "compression": manifest.compression,
        "dropped": manifest.dropped,
        "leakage": [leak.model_dump() for leak in manifest.leakage],
        "homology": manifest.homology and manifest.homology.model_dump(),
        "readings": manifest.readings,
        "warnings": manifest.warnings,
        "warning_codes": list(manifest.coded_warnings.values()),
    }


def overview(manifest: Manifest) -> Lines:
    """Describes a dataset's windows, splits and leakage, and how its inputs were read."""
    schema, total = manifest.record_schema, sum(manifest.splits.values())
    lines = [("Window length", f"{schema.length:,} bp" if schema.length else "varies by record")]
    if schema.length and (schema.crop or schema.bin):
        span = f"{schema.length - 2 * schema.crop:,} bp"
        if schema.crop:
            span += f", after a crop of {schema.crop:,} bp at each end"
        lines.append(("Labelled span", span))
    if schema.bin:
        bins = f"{schema.bins:,} of {schema.bin:,} bp"
        if manifest.tracks:
            bins += f", for {counted(len(manifest.tracks), 'track')}"
        if manifest.transform:
            bins += f" ({manifest.transform} transform)"
        if schema.target_dtype != "float16":
            bins += f", as {schema.target_dtype}"
        lines.append(("Bins", bins))
    shares = [f"{name} {count:,} ({count / total:.1%})" for name, count in manifest.splits.items()]
    lines.append(("Records", f"{total:,}: {some(shares, 12)}"))
    if manifest.folds:
        held = [f"{name} is {some(parts, 8)}" for name, parts in manifest.folds.items()]
        lines.append(("Folds", "; ".join(held)))
    for column, classes in list(manifest.classes.items())[:_SHOWN_ITEMS]:
        numbered = [f"{number} = {name}" for number, name in enumerate(classes)]
        lines.append(("Label classes", f"{some(numbered, 10)} (from column {column})"))
    if (more := len(manifest.classes) - _SHOWN_ITEMS) > 0:
        lines.append(("", f"and those of {counted(more, 'more column')}"))
    if manifest.dropped:
        lines.append(
            ("Dropped", ", ".join(f"{n:,} ({why})" for why, n in manifest.dropped.items()))
        )
    if len(manifest.splits) > 1 and manifest.format:
        lines += _leakage(manifest)
    if found := manifest.homology:
        lines += [("Near-copies", found.finding), ("", f"({found.meaning})")]
        if found.repeats >= _MANY_REPEATS:
            lines.append(("", f"{found.repeats:.0%} of the sequence was skipped as repeats"))
        if found.limits:
            lines.append(("", f"the search was bounded: {'; '.join(found.limits)}"))
    return lines + _readings(manifest.readings)


def _readings(readings: dict[str, dict[str, str]]) -> Lines:
    lines = []
    for path, decided in list(readings.items())[:_SHOWN_ITEMS]:
        lines.append(("Read", short(path)))
        lines += [("", f"  {subject}: {value}") for subject, value in decided.items()]
    if (more := len(readings) - _SHOWN_ITEMS) > 0:
        lines.append(("", f"and {counted(more, 'more file')}, which --json lists"))
    return lines


def storage_line(manifest: Manifest, shards: int, size: str) -> tuple[str, str]:
    """Describes a dataset's size and storage."""
    schema = manifest.record_schema
    encoding = f"{schema.encoding} sequence, " if schema.sequences else ""
    compression = "uncompressed" if manifest.compression == "none" else manifest.compression
    return "Size", f"{size} in {counted(shards, 'shard')} ({encoding}{compression})"


def _finished(manifest: Manifest) -> Lines:
    size = "unknown," if manifest.shard_bytes is None else sized(manifest.shard_bytes)
    return [*overview(manifest), storage_line(manifest, len(manifest.shards), size)]


def outcome(
    result: Outcome, more_facts: dict[str, Any], more_lines: Lines
) -> tuple[dict[str, Any], str]:
    """Describes how a run ended, and how to read its dataset."""
    manifest, folder = result.manifest, short(result.folder)
    content = {"status": result.status, "out": result.folder, **facts(manifest), **more_facts}
    content |= {"shards": len(manifest.shards), "bytes": manifest.shard_bytes}
    content["seconds"] = {stage: round(taken, 2) for stage, taken in result.seconds.items()}
    content["counters"] = result.counters
    if result.status == "prepared":
        return content, f"The job was prepared, and not submitted.\n{table(overview(manifest))}"
    if result.status == "submitted":
        content["job_id"] = result.job_id
        title = (
            f"Submitted as job {result.job_id}. {folder} is finished once it has a manifest.json."
        )
        return content, f"{title}\n{table(overview(manifest))}"
    title = {
        "built": f"Built and validated {folder} in {result.seconds['total']:.1f} s.",
        "resumed": f"Resumed and validated {folder} in {result.seconds['total']:.1f} s.",
        "unchanged": f"{folder} is up to date.",
    }[result.status]
    reader = f"dataset.tensorflow({next(iter(manifest.folds or manifest.splits))!r}, batch_size=4)"
    feature = next(iter(manifest.record_schema.features))
    usage = [
        "import genobeam",
        f"dataset = genobeam.open_dataset({folder!r})",
        f"batch = next(iter({reader}))  # or .torch, .numpy",
        f"print(batch[{feature!r}].shape)",
    ]
    text = [title, table(_finished(manifest) + more_lines), "", "Read it in Python:", ""]
    return content, "\n".join(text + [f"    {line}" for line in usage])


def inspection(manifest: Manifest) -> str:
    """Describes a dataset with its features and provenance."""
    schema = manifest.record_schema
    features = [(name, _declaration(feature)) for name, feature in schema.features.items()]
    options = [
        f"{name}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in manifest.options.items()
        if value not in (None, []) and value is not False
    ]
    origin = [("Written by", "Basenji or baskerville")]
    if manifest.format:
        inputs = [
            (role, f"{i.path} ({sized(i.size)}, {i.hash})") for role, i in manifest.inputs.items()
        ]
        origin = [
            ("Command", f"genobeam {manifest.command}, format {manifest.format}"),
            ("Fingerprint", manifest.fingerprint),
            ("Options", " ".join(options)),
            *_first_few(inputs),
            ("Versions", ", ".join(f"{name} {v}" for name, v in manifest.versions.items())),
        ]
    parts = [table(_finished(manifest)), f"\nFeatures of each {schema.record}", table(features)]
    return "\n".join([*parts, "\nProvenance", table(origin)])


def record(values: Record, manifest: Manifest) -> tuple[dict[str, Any], str]:
    """Describes one record."""
    schema = manifest.record_schema
    content, lines = {}, []
    for name, value in values.items():
        if name in schema.sequences:
            length = schema.length or int(values["length"])
            content[name] = letters = schema.codec.letters(value, length).decode()
            gc, unknown = letters.count("G") + letters.count("C"), letters.count("N")
            more = "..." if length > _SHOWN_BASES else ""
            shown = f"{letters[:_SHOWN_BASES]}{more} ({length:,} bp, "
            shown += f"{gc / max(length - unknown, 1):.1%} GC, {unknown:,} unknown)"
        elif name in schema.features and schema.features[name].is_array:
            numbers = value.astype(np.float64)
            content[name] = value.tolist()
            shown = f"{value.shape}, from {numbers.min():.4g} to {numbers.max():.4g}, "
            shown += f"mean {numbers.mean():.4g}"
        else:
            content[name] = np.asarray(value).tolist()
            shown = str(value)
            if name == schema.label and not np.ndim(value) and manifest.classes:
                shown += f" ({next(iter(manifest.classes.values()))[value]})"
            elif name == "position" and len(schema.sequences) != 1:
                shown += f" (POS {value + 1} in the VCF)"
        lines.append((name, shown))
    return content, table(lines)


def table(lines: Lines) -> str:
    """Lays out titled lines in two columns."""
    width = max(len(title) for title, _ in lines)
    return "\n".join(f"  {title:<{width}}  {text}" for title, text in lines)


def short(path: str) -> str:
    """Makes a path relative, if it is below the working directory."""
    return path if storage.is_remote(path) else path.removeprefix(os.getcwd() + os.sep)


def _declaration(feature: StoredFeature) -> str:
    text = f"{feature.type} list, {feature.dtype} {feature.shape or ''}".rstrip()
    if feature.per != "record":
        text += f", per {feature.per}"
    if feature.channels:
        text += f", with channels of {feature.channels}"
    return text


def _leakage(manifest: Manifest) -> Lines:
    texts = [
        f"{leak.split} windows that overlap {leak.other}: {leak.input_input:,} ({leak.kinds})"
        for leak in manifest.leakage
    ]
    if manifest.spares_train:
        texts.insert(0, "train shares no base with a held-out split")
    first, *others = texts or ["no base is in two splits"]
    return _first_few([("Leakage", first), *(("", text) for text in others)])


def _first_few(lines: Lines) -> Lines:
    if len(lines) <= _SHOWN_ITEMS:
        return lines
    return [*lines[:_SHOWN_ITEMS], ("", f"and {len(lines) - _SHOWN_ITEMS:,} more; see --json")]


def description(path: str, pattern: str) -> tuple[dict[str, Any], str]:
    """Describes a model's signatures, and its variables that match a pattern."""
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
    """Describes a prediction's stored outputs, tables and correlations."""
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
        each = ", ".join(f"{name} {r:.3f}" for name, r in tracks[:_SHOWN_ITEMS])
        if len(tracks) > _SHOWN_ITEMS:
            each += ", ..."
        mean = f"mean {np.mean(defined):.3f}" if defined else "undefined"
        lines.append((f"Pearson, {split}", f"{output}: {mean} ({each})"))
        correlations.setdefault(split, {})[output] = [
            None if math.isnan(r) else r for _, r in tracks
        ]
    return {"tables": tables, "pearson": correlations}, lines
