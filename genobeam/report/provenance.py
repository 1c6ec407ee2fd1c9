"""The options and inputs of a dataset, as its report shows them."""

import posixpath
import shlex

from genobeam.dataset.manifest import Manifest


def file_name(path: str) -> str:
    """Without its folder, so that a page is the same wherever it is built, and safe to pass on."""
    return posixpath.basename(path.rstrip("/"))


def flags(manifest: Manifest) -> list[str]:
    """Each option that has a value, quoted for a shell. For `build`, its inputs too."""
    inputs = {role: file_name(info.path) for role, info in manifest.inputs.items()}
    named = {role: name for role, name in inputs.items() if role.isidentifier()}
    options = (named if manifest.command == "build" else {}) | manifest.options
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif value is not None and value is not False and value != []:
            between = "/" if name == "cut_shift" else ","
            text = between.join(map(str, value)) if isinstance(value, list) else str(value)
            words.append(f"{flag}{'=' if text.startswith('-') else ' '}{shlex.quote(text)}")
    return words
