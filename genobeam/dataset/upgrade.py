"""All that is known of older manifests: what they leave out, and what it was at the time."""

from contextlib import suppress
from typing import Any

from genobeam.inputs.columns import expand_range

_BEHAVIOURS = {
    "sequence": {"per": "base", "channels": "bases", "role": "sequence"},
    "alt_sequence": {"per": "base", "channels": "bases", "role": "sequence"},
    "target": {"per": "bin", "channels": "tracks"},
    "umap": {"per": "bin"},
    "label": {"role": "label"},
}

Json = dict[str, Any]


def upgrade(manifest: Json) -> Json:
    """Fills in the keys that an older manifest.json lacks, in place, and returns it.

    A feature with no `axis` gets the one that its `per` implies when the schema is parsed.
    """
    with suppress(KeyError, TypeError, AttributeError):  # damaged, which parsing then reports
        schema = manifest["schema"]
        for name, feature in schema["features"].items():
            if "per" not in feature:
                feature |= _BEHAVIOURS.get(name, {})
        schema.setdefault("mirrored", _was_mirrored(manifest))
        if manifest.get("rules") is None and manifest["command"] == "build":
            manifest["shuffled"] = not {"intervals", "variants"} & manifest["inputs"].keys()
        if manifest.get("decisions") is None and manifest.get("transform") is not None:
            manifest["track_settings"] = {"clip": "hard"} | manifest.get("track_settings", {})
        if not manifest.get("label_names") and "label" in schema["features"]:
            manifest["label_names"] = _label_names(manifest)
    return manifest


def _was_mirrored(manifest: Json) -> bool:
    """Windows were mirrored on request, at an anchor, and for genes."""
    options, readings = manifest["options"], manifest.get("readings", {}).values()
    is_genes = any(reading.get("format", "").startswith("GTF") for reading in readings)
    return bool(options.get("mirror_strands") or options.get("anchor") or is_genes)


def _label_names(manifest: Json) -> list[str]:
    """Returns the columns that --label-column named, if they account for the label's values."""
    count = (manifest["schema"]["features"]["label"]["shape"] or [1])[0]
    names = list(map(str, manifest["options"].get("label_column") or ()))
    if len(names) != count:
        names = list(dict.fromkeys(name for given in names for name in expand_range(given)))
    return names if len(names) == count else []
