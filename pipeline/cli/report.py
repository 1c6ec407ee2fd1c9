"""The `report` command."""

import argparse

from genobeam import storage
from genobeam.dataset.stored import StoredDataset
from genobeam.pipeline.cli import describe
from genobeam.pipeline.cli.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DIR")


def run(arguments: argparse.Namespace, terminal: Terminal) -> None:
    manifest = StoredDataset.open(storage.absolute(arguments.dataset)).manifest
    for warning in manifest.warnings:
        terminal.notes.warn(warning)
    terminal.result(describe.facts(manifest), describe.table(describe.finished(manifest)))
