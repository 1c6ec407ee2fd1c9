"""The options and inputs of a dataset, as its report shows them."""

import posixpath
import shlex

from genobeam.dataset.manifest import Manifest


def file_name(path: str) -> str:
    """Without its folder, so that a page is the same wherever it is built, and safe to pass on."""
    return posixpath.basename(path.rstrip("/"))


def command(manifest: Manifest) -> str:
    """Gives the command that makes the dataset, for a shell in the folder that its inputs share."""
    folders = [posixpath.dirname(word) for word in manifest.arguments if word.startswith("/")]

    def relative(word: str) -> str:
        if not word.startswith("/"):
            return word
        path = posixpath.relpath(word, shared)
        return f"./{path}" if path.startswith(("-", "~")) else path

    shared = posixpath.commonpath(folders) if folders else "/"
    return shlex.join(["genobeam", *map(relative, manifest.arguments)])


def options(manifest: Manifest) -> list[str]:
    """Lists each option that has a value, for a dataset that no command makes."""
    return [
        f"{name}={value}"
        for name, value in manifest.options.items()
        if value not in (None, []) and value is not False
    ]
