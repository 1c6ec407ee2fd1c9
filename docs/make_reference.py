"""Rewrites the pages of options and of the Python API, from the models and the docstrings."""

import inspect
import re
import textwrap
from itertools import groupby
from pathlib import Path

import genobeam.transforms
from genobeam.options.build import BuildConfig
from genobeam.options.convert import ConvertConfig
from genobeam.options.kinds import flag
from genobeam.pipeline.cli.main import described, parsers
from genobeam.predict.options import PredictConfig
from genobeam.reading.options import ReadOptions, RecordOptions

OPTIONS = Path(__file__).parent / "reference/options.md"
FIRST_MADE = "## `build` and `plan`"
PYTHON_HEAD = """\
# Python reference

In the examples, `dataset` is the open demo dataset, and `np` is NumPy.
[Commands and options](options.md) lists the options of `build`.

## `genobeam`
"""
TRANSFORMS_HEAD = """\
## The Beam transforms

These are in `genobeam.transforms`. [Your own features](../how-to/beam.md) shows whole pipelines.
"""


def rows(entries, model):
    yield "\n| Flag | Meaning |\n|---|---|"
    for _, name, metavar, text in entries:
        spelling = flag("no_" + name if model.model_fields[name].default is True else name)
        usage = f"{spelling} {metavar}".strip().replace("|", r"\|")
        yield f"| `{usage}` | {text} |"


def options_page():
    lines = [OPTIONS.read_text().partition(FIRST_MADE)[0] + FIRST_MADE]
    for group, entries in groupby(described(BuildConfig), key=lambda entry: entry[0]):
        lines += [f"\n### {group}", *rows(entries, BuildConfig)]
    of_build = {entry[1:] for entry in described(BuildConfig)}
    for model in (ConvertConfig, PredictConfig):
        entries = [entry for entry in described(model) if entry[1] != "source"]
        lines += [
            f"\n## `{model.command}`",
            *rows([e for e in entries if e[1:] not in of_build], model),
        ]
        shared = [f"`{flag(entry[1])}`" for entry in entries if entry[1:] in of_build]
        names = ", ".join(shared).replace("--wait", "--no-wait")
        lines.append(f"\nThese flags work as in `build`: {names}.")
    for name, parser in parsers()[1].items():
        if not parser.epilog:  # those that have one take a job's options, which are above
            lines += [f"\n## `{name}`", "\n| Flag | Meaning |\n|---|---|", *plain_rows(parser)]
    return "\n".join(lines) + "\n"


def plain_rows(parser):
    moved = [name for name, action in parser.flags.items() if action.metavar == "PATH"]
    for spelling, action in parser.flags.items():
        if spelling not in ("-h", "--help", "--json", "--verbose", *moved):
            usage = f"{spelling} {action.metavar or ''}".strip()
            yield f"| `{usage}` | {action.help % vars(action)} |"
    if moved:
        names = ", ".join(f"`{name}`" for name in moved)
        yield f"\nWith `--deep`, these say where a moved input is now: {names}."
        yield "`--source` is the dataset that `convert` or `predict` started from."


def signature(value):
    parameters = inspect.signature(value.__init__ if isinstance(value, type) else value).parameters
    bare = [p.replace(annotation=p.empty) for p in parameters.values() if p.name != "self"]
    return inspect.Signature(bare)


def docstring(value, spelled=str):
    """The docstring, with its sections as Markdown."""
    text, *sections = re.split(r"(?m)^(Args|Attributes|Raises|Example):\n", inspect.getdoc(value))
    lines = [text.strip(), ""]
    for title, body in zip(sections[::2], map(textwrap.dedent, sections[1::2]), strict=True):
        if title == "Example":
            lines += ["```pycon", body.strip(), "```", ""]
        else:
            items = re.findall(r"(?m)^(\w+): (.*(?:\n .*)*)", body)
            lines += ["It raises:", ""] if title == "Raises" else []
            lines += [*(f"- `{spelled(key)}`: {' '.join(text.split())}" for key, text in items), ""]
    return lines


def entry(name, value):
    """A heading, the signature, and the docstring."""
    if isinstance(value, type) and issubclass(value, Exception):
        usage = f"{name}(message)  # exit_status {value.exit_status}"
    else:
        usage = f"{name}{signature(value)}"
    return [f"### `{name}`", "", "```text", usage, "```", "", *docstring(value)]


def python_page():
    values = {name: getattr(genobeam, name) for name in genobeam.__all__}
    lines = [PYTHON_HEAD]
    for name in sorted(values, key=lambda name: (name.endswith("Error"), name[0].isupper())):
        lines += entry(name, values[name])
        if name == "Dataset":
            for method, function in inspect.getmembers(genobeam.Dataset, inspect.isfunction):
                lines += [] if method.startswith("_") else entry(f"Dataset.{method}", function)
    lines.append("## Reader options\n")
    for model in (RecordOptions, ReadOptions):
        lines += docstring(model, lambda name: f"{name}={getattr(ReadOptions(), name)!r}")
    lines.append(TRANSFORMS_HEAD)
    for name in genobeam.transforms.__all__:
        lines += entry(name, getattr(genobeam.transforms, name))
    return "\n".join(lines)


PAGES = {OPTIONS: options_page, OPTIONS.with_name("python.md"): python_page}

if __name__ == "__main__":
    for page, make in PAGES.items():
        page.write_text(make())
