"""Describes a folder of versions, as JSON and in words."""

from typing import Any

from genobeam.dataset.pruning import Version
from genobeam.errors import counted, sized, some
from genobeam.pipeline.cli.describe import Result, short


def listing(root: str, listed: list[Version], deleted: list[Version]) -> Result:
    """Describes the versions that are there, and those that were just deleted."""
    content = {
        "out": root,
        "latest": next((version.name for version in listed if version.status == "latest"), None),
        "versions": list(map(_content, listed)),
        "deleted": list(map(_content, deleted)),
    }
    parts = [f"{short(root)} has {counted(len(listed), 'version')}, newest first."]
    parts += map(_text, listed)
    if deleted:
        size = sized(sum(version.size or 0 for version in deleted))
        names = some([version.name for version in deleted])
        parts.append(f"Deleted {counted(len(deleted), 'version')} ({size}): {names}.")
    return content, "\n\n".join(parts)


def _content(version: Version) -> dict[str, Any]:
    keys = ("fingerprint", "predecessor", "splits", "changes")
    known = version.manifest.model_dump(mode="json", include={*keys}) if version.manifest else {}
    return {
        "name": version.name,
        "out": version.folder,
        "status": version.status,
        "built": version.built and version.built.isoformat().replace("+00:00", "Z"),
        "bytes": version.size,
        **{key: known.get(key) for key in keys},
    }


def _text(version: Version) -> str:
    title = f"{version.name}  ({version.status.replace('-', ' ')})"
    if (manifest := version.manifest) is None:
        return title
    facts = [f"{version.built:%Y-%m-%d %H:%M} UTC"] if version.built else []
    facts += [sized(version.size or 0), counted(sum(manifest.splits.values()), "record")]
    facts += [counted(len(manifest.tracks), "track")] if manifest.tracks else []
    changes = manifest.changes.lines(short) if manifest.changes else []
    return "\n  ".join([title, ", ".join(facts), *changes])
