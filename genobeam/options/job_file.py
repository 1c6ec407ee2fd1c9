"""Gathers a job's options from a YAML file, a model or keywords."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

import yaml

from genobeam import limits, storage
from genobeam.errors import InputError, quote, suggest
from genobeam.inputs.files import identify
from genobeam.inputs.table import normal_name
from genobeam.inputs.text import TextFile
from genobeam.options.groups import CLUSTER_LISTS, key_of, pairs, runner_values
from genobeam.options.kinds import Options

_NULLS = ("", "~", "null")
_RUNNER = {"runner", "runner_option"}
M = TypeVar("M", bound=Options)


def configured(
    model: type[M], given: M | str | os.PathLike[str] | None, overrides: dict[str, Any]
) -> M:
    """Returns the options of a model or a job file, with some of them overridden."""
    if isinstance(given, Options):
        return given.changed(**overrides)
    from_file = {} if given is None else read(storage.absolute(given), model)
    if overrides.get("cluster"):  # it takes the place of the file's runner
        from_file = {name: from_file[name] for name in from_file.keys() - _RUNNER}
    values = from_file | overrides
    if "runner_option" in from_file and isinstance(overrides.get("runner_option"), Mapping):
        values["runner_option"] = runner_values(from_file["runner_option"]) | runner_values(
            overrides["runner_option"]
        )
    if "cluster_option" in from_file.keys() & overrides.keys():  # these add to the file's
        earlier, later = pairs(from_file["cluster_option"]), pairs(overrides["cluster_option"])
        replaced = set(map(key_of, later)).difference(CLUSTER_LISTS)
        values["cluster_option"] = [p for p in earlier if key_of(p) not in replaced] + later
    return model(**values)


def read(path: str, model: type[Options]) -> dict[str, Any]:
    """Reads a job file's options, with its paths taken from its own folder."""
    if "." not in path.rpartition("/")[2] and not storage.exists(path):
        raise InputError(f"There is no job file {path}. Lists take commas, as in --test chr1,chr2.")
    identify(path)
    lines: list[str] = []
    for _, batch in TextFile(path).lines():
        lines += batch
        if lines[0].startswith(">"):
            raise InputError(f"{path} looks like a genome, not a job file. Put --fasta before it.")
        if sum(map(len, lines)) + len(lines) > limits.LINE_BYTES:
            raise InputError(
                f"{path} is over 1 MiB, so it is not a job file. Did you mean --fasta?"
            )
    values, folder = parse("\n".join(lines), path, model), storage.parent(path)
    for name in values.keys() & {*model.named("input"), *model.named("output")}:
        paths = values[name]
        if isinstance(paths, str):
            values[name] = storage.absolute(paths, folder)
        else:
            values[name] = [storage.absolute(each, folder) for each in paths]
    return values


def parse(text: str, origin: str, model: type[Options]) -> dict[str, Any]:
    """Parses YAML options. Values stay text, since YAML would make a contig `010` the number 8."""
    lines = text.replace("\xa0", " ").split("\n")
    text = "\n".join(
        "" if line.startswith("```") else line.rstrip().expandtabs(2) for line in lines
    )
    try:
        documents = [node for node in yaml.compose_all(text, yaml.BaseLoader) if node.value]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = getattr(error, "problem", None) or getattr(error, "reason", "")
        raise InputError(f"{where}: this is not valid YAML: {problem}.") from None
    except (RecursionError, ValueError, OverflowError):
        raise InputError(f"{origin}: this is not valid YAML.") from None
    if len(documents) > 1 or (documents and not isinstance(documents[0], yaml.MappingNode)):
        raise InputError(
            f"{origin} should be one YAML document of lines such as 'length: 1024'. "
            "A genome goes after --fasta, and a table of sequences after --sequences."
        )
    values: dict[str, Any] = {}
    for key, node in documents[0].value if documents else ():
        where = f"{origin}, line {key.start_mark.line + 1}"
        name = normal_name(key.value) if isinstance(key, yaml.ScalarNode) else "?"
        if name not in model.model_fields:
            near = suggest(name, model.model_fields)
            if any(other.value == "runner" for other, _ in documents[0].value):
                near += " Beam's own options go under runner_option."
            raise InputError(f"{where}: there is no option {quote(name)}.{near}")
        if name in values:
            raise InputError(f"{where}: {name} is given twice. Remove one.")
        if name in ("cluster_option", "runner_option") and isinstance(node, yaml.MappingNode):
            values[name] = _mapping(node, f"{where}: {name}")
        else:
            values[name] = _value(node, f"{where}: {name}")
        if values[name] is not None and (fault := model.fault_in(name, values[name])):
            raise InputError(f"{where}: {fault}")
    return {name: value for name, value in values.items() if value is not None}


def _mapping(node: yaml.MappingNode, where: str) -> dict[str, str | list[str]]:
    values: dict[str, str | list[str] | None] = {}
    for key, item in node.value:
        if (name := str(_value(key, where))) in values:
            raise InputError(f"{where}: {name} is given twice. Remove one.")
        values[name] = _value(item, where)
    return {key: value for key, value in values.items() if value is not None}


def _value(node: yaml.Node, where: str) -> str | list[str] | None:
    if isinstance(node, yaml.ScalarNode):
        return None if not node.style and node.value.lower() in _NULLS else str(node.value).strip()
    if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
        raise InputError(f"{where} takes a value or a list. Put text that has {{ or [ in quotes.")
    return [item.value for item in node.value]
