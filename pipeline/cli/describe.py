"""Describes what each command made or found, as JSON and in words."""

import fnmatch
import math
import os
from dataclasses import asdict
from typing import Any

import numpy as np

from genobeam import storage
from genobeam.dataset.containers import CONTAINERS
from genobeam.dataset.manifest import Manifest
from genobeam.errors import counted, sized, some
from genobeam.jobs.estimate import Needs
from genobeam.jobs.plan import Plan
from genobeam.pipeline.api import Outcome
from genobeam.predict import tables
from genobeam.predict.models import find_model
from genobeam.records.schema import Record, StoredFeature
from genobeam.report.bases import Distance
from genobeam.report.summary import Comparison, Summary
from genobeam.tracks.table import TargetsTable

Lines = list[tuple[str, str]]
"""Texts, each with a title that may be empty."""
Result = tuple[dict[str, Any], str]
"""What a command prints with --json, and what it prints without."""

_SHOWN_BASES = 60
_SHOWN_ITEMS = 6
_SHOWN_SPLITS = 12
_SHOWN_TRACKS = 20
_HOW_TO_READ = """

Read it in Python:

    import genobeam
    dataset = genobeam.open_dataset({!r})
    batch = next(iter(dataset.tensorflow({!r}, batch_size=4)))  # or .torch, .numpy
    print(batch[{!r}].shape)"""


def outcome(run: Outcome) -> Result:
    """Describes how a run ended, and how to read its dataset."""
    manifest, folder = run.manifest, short(run.folder)
    content = {"status": run.status, "out": run.folder, **summary(manifest)}
    content |= {"shards": len(manifest.shards), "bytes": manifest.shard_bytes}
    content |= manifest.model_dump(mode="json", include={"built"})
    content["seconds"] = {stage: round(taken, 2) for stage, taken in run.seconds.items()}
    content["counters"] = run.counters
    content["reuse"] = run.reuse and run.reuse._asdict()
    reuse = [("Binning", str(run.reuse))] if run.reuse and run.reuse.reused else []
    took = f"in {run.seconds['total']:.1f} s"
    title = {
        "built": f"Built and validated {folder} {took}.",
        "resumed": f"Resumed and validated {folder} {took}.",
        "unchanged": f"{folder} is up to date.",
        "published": f"Accepted the changes of {folder}, which is now the latest version.",
        "prepared": "The job was prepared, and not submitted.",
        "submitted": f"Submitted as job {run.job_id}. "
        f"{folder} is finished once it has a manifest.json.",
    }[run.status]
    if run.status == "submitted":
        content["job_id"] = run.job_id
    if run.status in ("prepared", "submitted"):
        return content, titled(title, _overview(manifest) + reuse)
    lines = _finished(manifest) + reuse
    if manifest.command == "predict":
        more_content, more_lines = _predictions(run.folder, manifest)
        content, lines = content | more_content, lines + more_lines
    split = next(iter(manifest.folds or manifest.splits))
    feature = next(iter(manifest.record_schema.features))
    how = _HOW_TO_READ.format(folder, split, feature)
    if how_to_load := CONTAINERS[manifest.container].how_to_load:
        how += "\n\n" + how_to_load.format(folder)
    return content, titled(title, lines) + how


def plan(planned: Plan, needs: Needs | None) -> Result:
    """Describes the dataset that a build would make, and what the job needs on a cluster."""
    manifest, size, shards = planned.manifest, planned.estimated_bytes(), len(planned.shards)
    content = {"status": "planned", **summary(manifest), "shards": shards, "estimated_bytes": size}
    lines = [*_overview(manifest), _size(manifest, shards, f"about {sized(size)}")]
    if needs:
        content |= {"scratch_bytes": needs.scratch_bytes, "cluster": asdict(needs)}
    elif folders := planned.source.scratch_folders:
        content["scratch_bytes"] = scratch = sum(task.bytes for task in planned.source.tasks())
        lines.append(("Scratch", f"{sized(scratch)} of binned tracks to write in {some(folders)}"))
    text = titled("The inputs passed every check. The dataset would be:", lines)
    return content, f"{text}\n\n{_needs(needs)}" if needs else text


def _needs(needs: Needs) -> str:
    """Describes what a job needs on a cluster."""
    hours = needs.cpu_hours
    time = f"{hours:,.1f} CPU hours" if hours >= 1 else counted(math.ceil(60 * hours), "CPU minute")
    tasks = counted(needs.most_tasks, "task")
    disk = f"{sized(needs.worker_disk_bytes)} for each worker"
    if needs.machine_disk_bytes:
        disk += f", and {sized(needs.machine_disk_bytes)} for each machine's copies of the inputs"
    scratch = f"{sized(needs.scratch_bytes)} in {needs.scratch}" if needs.scratch else "none"
    lines = [
        ("Workers", f"{needs.workers:,}, of one core each (the largest stage has {tasks})"),
        ("Memory", f"{needs.worker_memory_bytes >> 30} GiB for each worker"),
        ("Disk", disk),
        ("Scratch", scratch),
        ("Time", f"roughly {time} in all"),
    ]
    return titled("On the cluster, the job would need:", lines)


def inspection(folder: str, manifest: Manifest) -> Result:
    """Describes a dataset with its features and provenance."""
    schema = manifest.record_schema
    features = [(name, _declaration(feature)) for name, feature in schema.features.items()]
    options = [
        f"{name}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in manifest.options.items()
        if value not in (None, []) and value is not False
    ]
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
    parts = [
        titled(short(folder), _finished(manifest)),
        titled(f"Features of each {schema.record}", features),
        titled(
            "Provenance", origin if manifest.format else [("Written by", "Basenji or baskerville")]
        ),
    ]
    return {"out": folder, **manifest.model_dump(mode="json", by_alias=True)}, "\n\n".join(parts)


def record(values: Record, manifest: Manifest) -> Result:
    """Describes one record."""
    schema = manifest.record_schema
    content, lines = {}, []
    for name, value in values.items():
        if name in schema.sequences:
            length = schema.length or int(values["length"])
            content[name] = text = schema.codec.text(value, length).decode()
            letters = schema.codec.letters(value, length).decode()
            gc, unknown = letters.count("G") + letters.count("C"), letters.count("N")
            more = "..." if length > _SHOWN_BASES else ""
            shown = f"{text[:_SHOWN_BASES]}{more} ({length:,} bp, "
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
    return content, _table(lines)


def model(path: str, pattern: str) -> Result:
    """Describes a model's signatures, and its variables that match a pattern."""
    loaded = find_model(path).loaded
    signatures, parts = {}, []
    for name, function in loaded.functions.items():
        signatures[name] = {
            "inputs": {key: spec._asdict() for key, spec in function.inputs.items()},
            "outputs": {key: spec._asdict() for key, spec in function.outputs.items()},
        }
        lines = [(f"input {key}", str(spec)) for key, spec in function.inputs.items()]
        lines += [(f"output {key}", str(spec)) for key, spec in function.outputs.items()]
        parts.append(titled(f"Signature {name}", lines))
    variables, lines, total = [], [], 0
    for name, shape in loaded.variables():
        if pattern in name or fnmatch.fnmatchcase(name, pattern):
            count = math.prod(shape)
            variables.append({"name": name, "shape": shape, "count": count})
            lines.append((name, f"{shape}  {count:,}"))
            total += count
    parts.append(
        titled(f"{counted(len(lines), 'variable')}, with {counted(total, 'value')}", lines)
    )
    return {"signatures": signatures, "variables": variables, "values": total}, "\n".join(parts)


def targets(table: TargetsTable, out: str, preset: str | None) -> Result:
    """Describes a proposed targets table."""
    lines, rows = [], []
    for track, cells in zip(table.tracks, table.cells, strict=True):
        numbers = {name: getattr(track, name) for name in ("scale", "clip_soft", "clip")}
        stated = [f"{name} {value:g}" for name, value in numbers.items() if value is not None]
        lines += [(track.identifier, ", ".join([track.sum_stat, *stated])), ("", cells["reason"])]
        rows.append(track.model_dump(mode="json") | {"reason": cells["reason"]})
    text = titled(
        f"Wrote {counted(len(rows), 'track')} to {short(out)}.", lines[: 2 * _SHOWN_TRACKS]
    )
    if len(rows) > _SHOWN_TRACKS:
        text += f"\nThe table's reason column explains the other {len(rows) - _SHOWN_TRACKS:,}."
    text += "\nCheck the numbers, and then give the table to --targets"
    return {"out": out, "tracks": rows}, text + (f", with --preset {preset}." if preset else ".")


def report(found: Summary, against: Comparison | None) -> tuple[dict[str, Any], Lines]:
    """Describes the distances between splits, and any comparison with another dataset."""
    manifest, leaks = found.manifest, found.leakage
    content: dict[str, Any] = {
        "splits": manifest.splits,
        "leakage": None if leaks is None else [leak.model_dump() for leak in leaks],
        "reference": found.reference,
        "distances": {split: d and d._asdict() for split, d in found.distances.items()},
        "homology": manifest.homology and manifest.homology.model_dump(),
    }
    lines = [
        (f"{split} from {found.reference}", _distance(distance, found.reference))
        for split, distance in list(found.distances.items())[:_SHOWN_SPLITS]
    ]
    if against is None:
        return content, lines
    content["against"] = {p.split: p.distance and p.distance._asdict() for p in against.pairs}
    if found.samples and against.other.samples:
        for split, theirs, distance in against.pairs[:_SHOWN_SPLITS]:
            lines.append((f"{split} from {theirs} of {against.name}", _distance(distance, split)))
    if against.copies is not None:
        content["homology_against"] = [shared._asdict() for shared in against.copies.splits]
        texts = [
            f"{counted(windows, split + ' window')} with {other:,} of {theirs} of {against.name}"
            for split, theirs, windows, other in against.copies.splits[:_SHOWN_SPLITS]
        ]
        lines += _under(
            "Near-copies", texts or [f"none in {against.name}, for any held-out window"]
        )
    return content, lines


def summary(manifest: Manifest) -> dict[str, Any]:
    """Returns what --json says of any dataset or plan."""
    schema = manifest.record_schema
    return {
        "fingerprint": manifest.fingerprint,
        "records": sum(manifest.splits.values()),
        "splits": manifest.splits,
        "genomes": manifest.genomes,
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
        **manifest.model_dump(mode="json", include={"predecessor", "changes"}),
        "readings": manifest.readings,
        "warnings": manifest.warnings,
        "warning_codes": list(manifest.coded_warnings.values()),
    }


def titled(title: str, lines: Lines) -> str:
    """Lays out lines in two columns, below a title."""
    return f"{title}\n{_table(lines)}" if lines else title


def short(path: str) -> str:
    """Makes a path relative, if it is below the working directory."""
    return path if storage.is_remote(path) else path.removeprefix(os.getcwd() + os.sep)


def _table(lines: Lines) -> str:
    width = max(len(title) for title, _ in lines)
    return "\n".join(f"  {title:<{width}}  {text}" for title, text in lines)


def _under(title: str, texts: list[str]) -> Lines:
    return [("" if at else title, text) for at, text in enumerate(texts)]


def _finished(manifest: Manifest) -> Lines:
    size = "unknown," if manifest.shard_bytes is None else sized(manifest.shard_bytes)
    built = [("Built", f"{manifest.built:%Y-%m-%d %H:%M} UTC")] if manifest.built else []
    return [*_overview(manifest), _size(manifest, len(manifest.shards), size), *built]


def _size(manifest: Manifest, shards: int, size: str) -> tuple[str, str]:
    schema = manifest.record_schema
    encoding = f"{schema.encoding} sequence, " if schema.sequences else ""
    compression = "uncompressed" if manifest.compression == "none" else manifest.compression
    return "Size", f"{size} in {counted(shards, 'shard')} ({encoding}{compression})"


def _overview(manifest: Manifest) -> Lines:
    """Describes a dataset's windows, splits and leakage, and how its inputs were read."""
    schema, total = manifest.record_schema, sum(manifest.splits.values())
    lines = [("Window length", f"{schema.length:,} bp" if schema.length else "varies by record")]
    if schema.length and (schema.crop or schema.bin):
        span = f"{schema.length - 2 * schema.crop:,} bp"
        if schema.crop:
            span += f", after a crop of {schema.crop:,} bp at each end"
        lines.append(("Labelled span", span))
    if schema.bin:
        lines += _bins(manifest)
    shares = [f"{name} {count:,} ({count / total:.1%})" for name, count in manifest.splits.items()]
    lines.append(("Records", f"{total:,}: {some(shares, _SHOWN_SPLITS)}"))
    lines += _genomes(manifest)
    if manifest.folds:
        held = [f"{name} is {some(parts, 8)}" for name, parts in manifest.folds.items()]
        lines.append(("Folds", "; ".join(held)))
    for column, classes in list(manifest.classes.items())[:_SHOWN_ITEMS]:
        numbered = [f"{number} = {name}" for number, name in enumerate(classes)]
        lines.append(("Label classes", f"{some(numbered, 10)} (from column {column})"))
    if (more := len(manifest.classes) - _SHOWN_ITEMS) > 0:
        lines.append(("", f"and those of {counted(more, 'more column')}"))
    if dropped := [f"{count:,} ({why})" for why, count in manifest.dropped.items()]:
        lines.append(("Dropped", ", ".join(dropped)))
    if len(manifest.splits) > 1 and manifest.format:
        lines += _leakage(manifest)
    if found := manifest.homology:
        lines += [("Near-copies", found.finding), ("", f"({found.meaning})")]
        lines += [("", found.estimate)] if found.estimate else []
        if found.limits:
            lines.append(("", f"the search was bounded: {'; '.join(found.limits)}"))
    lines += _readings(manifest.readings)
    if changes := manifest.changes:
        lines += [("Follows", changes.since), *_under("Changes", changes.lines(short))]
    return lines


def _genomes(manifest: Manifest) -> Lines:
    """Counts the records of the first few genomes, in each split."""
    texts = []
    for name, counts in manifest.genomes.items():
        listed = [f"{split} {count:,}" for split, count in counts.items() if count]
        texts.append(f"{name}: {some(listed, _SHOWN_SPLITS) or 'no records'}")
    return [("Genomes", f"{len(texts):,}"), *_first_few([("", t) for t in texts])] if texts else []


def _bins(manifest: Manifest) -> Lines:
    """Describes each output's bins and tracks, or the window's bins if there is no output."""
    schema, lines = manifest.record_schema, []
    transform = f" ({manifest.transform} transform)" if manifest.transform else ""
    for name in schema.targets:
        feature = schema.features[name]
        if (axis := feature.axis) is None:
            continue
        text = f"{axis.count:,} of {axis.step:,} bp, for {counted(len(feature.tracks), 'track')}"
        text += transform if feature.dtype == "float16" else f"{transform}, as {feature.dtype}"
        lines.append(("Bins" if schema.targets == ["target"] else f"Bins of {name}", text))
    return lines or [("Bins", f"{schema.bins:,} of {schema.bin:,} bp{transform}")]


def _readings(readings: dict[str, dict[str, str]]) -> Lines:
    lines = []
    for path, decided in list(readings.items())[:_SHOWN_ITEMS]:
        lines.append(("Read", short(path)))
        lines += [("", f"  {subject}: {value}") for subject, value in decided.items()]
    if (more := len(readings) - _SHOWN_ITEMS) > 0:
        lines.append(("", f"and {counted(more, 'more file')}, which --json lists"))
    return lines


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
    return _first_few(_under("Leakage", texts or ["no base is in two splits"]))


def _first_few(lines: Lines) -> Lines:
    if len(lines) <= _SHOWN_ITEMS:
        return lines
    return [*lines[:_SHOWN_ITEMS], ("", f"and {len(lines) - _SHOWN_ITEMS:,} more; see --json")]


def _distance(found: Distance | None, halved: str) -> str:
    if found is None:
        return "too few windows for a distance"
    return (
        f"Fréchet distance {found.distance:.3g} (halves of {halved} differ by {found.baseline:.3g})"
    )


def _predictions(folder: str, manifest: Manifest) -> tuple[dict[str, Any], Lines]:
    """Describes a prediction's stored outputs, tables and correlations."""
    features = manifest.record_schema.features
    shapes = [f"{name} {feature.shape}" for name, feature in features.items() if feature.is_array]
    files = {info.file for info in manifest.files}
    known = [tables.Correlations.file, tables.TopClasses.file, tables.VariantEffects.file]
    known += [tables.PredictionTable.file, tables.HDF5, tables.PARQUET, tables.GENE_PARQUET]
    written = [name for name in known if name in files]
    lines = [("Stored", ", ".join(shapes))]
    if written:
        lines.append(("Tables", ", ".join(written)))
    groups: dict[tuple[str, str], list[tuple[str, float]]] = {}
    if (file := tables.Correlations.file) in files:
        for row in storage.read(storage.join(folder, file)).decode().splitlines()[1:]:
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
    return {"tables": written, "pearson": correlations}, lines
