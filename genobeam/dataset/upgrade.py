"""All that is known of older manifests: what they leave out, and what it was at the time."""

import re
from contextlib import suppress
from typing import Any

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
        names = list(dict.fromkeys(name for given in names for name in _columns_in(given)))
    return names if len(names) == count else []


def _columns_in(given: str) -> list[str]:
    """Returns `4-6` as 4, 5 and 6, and anything else as it is."""
    ends = re.fullmatch(r"([0-9]{1,6})-([0-9]{1,6})", given)
    numbers = range(int(ends[1]), int(ends[2]) + 1) if ends else ()
    return list(map(str, numbers)) or [given]
