"""Rewrites the tables of options in docs/reference/options.md from the config models."""

from itertools import groupby
from pathlib import Path

from genobeam.commands.build.config import BuildConfig
from genobeam.commands.convert.config import ConvertConfig
from genobeam.commands.predict.config import PredictConfig
from genobeam.options.kinds import flag
from genobeam.pipeline.cli.flags import described

PAGE = Path(__file__).parent / "reference/options.md"
FIRST_MADE = "## `build` and `plan`"


def rows(entries, model):
    yield "\n| Flag | Meaning |\n|---|---|"
    for _, name, metavar, text in entries:
        spelling = flag("no_" + name if model.model_fields[name].default is True else name)
        yield f"| `{f'{spelling} {metavar}'.strip()}` | {text} |".replace("|NAME", r"\|NAME")


def page():
    lines = [PAGE.read_text().partition(FIRST_MADE)[0] + FIRST_MADE]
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
        lines.append(f"\nAs in `build`: {', '.join(shared).replace('--wait', '--no-wait')}.")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
