"""The Flex Template's entry point. Dataflow calls it with the parameters and Beam's flags."""

import argparse
import shlex
import sys

from genobeam.pipeline.cli.main import main


def launch(words: list[str]) -> int:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--job", required=True)
    parser.add_argument("--flags", default="")
    own, rest = parser.parse_known_args(words)
    return main(["build", own.job, *shlex.split(own.flags), *rest, "--no-wait"])


if __name__ == "__main__":
    sys.exit(launch(sys.argv[1:]))
