"""Runs the manual: each page's `sh` and `python` blocks, in order, beside the demo dataset."""

import doctest
import importlib.util
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import genobeam
from genobeam.pipeline.cli.main import parsers

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
NEEDS_TRAINERS = ROOT / "docs/tutorials/language-model.md"  # tests/trainers runs it
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(genobeam [^|<>$\n]*)$", re.MULTILINE)


def named(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@named([page for page in PAGES if BLOCK.search(page.read_text()) and page != NEEDS_TRAINERS])
def test_the_pages_commands_and_snippets_run(page, cli, demo, tmp_path, monkeypatch):
    shutil.copytree(demo, tmp_path / "genobeam-demo")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GENOBEAM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    names, unrun = {}, 0
    has_torch = all(map(importlib.util.find_spec, ("torch", "torchdata")))
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python" and "torch" in code and not has_torch:
            unrun += 1
            if page.parent.name == "tutorials":  # its later steps need the model
                pytest.skip("the training needs torch")
        elif language == "python":
            exec(compile(code, str(page), "exec"), names)
        else:
            for part in filter(str.strip, COMMAND.split(code.replace("\\\n", " "))):
                if COMMAND.fullmatch(part):  # in this process, which has TensorFlow loaded
                    result = cli(*shlex.split(part, comments=True)[1:])
                    assert result.status == 0, f"{part}\n{result.err}"
                else:
                    subprocess.run(["bash", "-e", "-o", "pipefail", "-c", part], check=True)
    if unrun:
        pytest.skip(f"all ran but {unrun} blocks that need torch")


@named(PAGES)
def test_links_tests_and_flags_that_a_page_names_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
    for file, test in re.findall(r"(tests/[\w/]+\.py)::(\w+)", text):
        assert f"def {test}(" in (ROOT / file).read_text()
    commands = parsers()[1]
    for command, rest in re.findall(
        r"(?m)^(?:\$ |\.venv/bin/)?genobeam (\w+)(.*)", text.replace("\\\n", " ")
    ):
        if command in commands:
            flags = {flag for flag in re.findall(r" (--[\w-]+)", rest) if "_" not in flag}
            assert (
                flags - {"--runner", "--project", "--region", "--parallelism"}
                <= commands[command].flags.keys()
            )


def test_the_generated_pages_are_current():
    for page, make in runpy.run_path(str(ROOT / "docs/make_reference.py"))["PAGES"].items():
        assert page.read_text() == make()


def test_the_examples_of_the_python_reference_run(demo, tmp_path, monkeypatch):
    """Those of the transforms are parts of pipelines, which how-to/beam.md runs whole."""
    pytest.importorskip("torchdata")
    shutil.copytree(demo, tmp_path / "genobeam-demo")
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/reference/python.md").read_text().partition("## The Beam")[0]
    names = {"genobeam": genobeam, "dataset": genobeam.open_dataset("genobeam-demo")}
    examples = doctest.DocTestParser().get_doctest(text.replace("```", ""), names, "", None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert failed == 0 and attempted > 15


def test_the_manuals_index_lists_every_page():
    listed = set(re.findall(r"\(([\w/-]+\.md)", (ROOT / "docs/README.md").read_text()))
    pages = {str(page.relative_to(ROOT / "docs")) for page in ROOT.glob("docs/**/*.md")}
    assert listed == pages - {"README.md"}


def test_the_files_that_the_architecture_names_exist():
    files = re.findall(r"`(\w+/[\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(files) > 30
    assert [f for f in files if not ((ROOT / f).exists() or (ROOT / "genobeam" / f).exists())] == []
