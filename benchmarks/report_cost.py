"""Prints the CPU seconds that report.html added to a dataset's build: gathering, and the page."""

import argparse
import time
from itertools import accumulate
from pathlib import Path

from genobeam.dataset import plan_file
from genobeam.dataset.stored import StoredDataset
from genobeam.report import findings
from genobeam.report.gather import Design, Gatherer
from genobeam.report.places import Places
from genobeam.report.summary import Summary
from genobeam.validation import shards

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset", type=Path)
dataset = StoredDataset.open(str(parser.parse_args().dataset))
manifest, spent = dataset.manifest, []


def timed(action, *arguments):
    started = time.thread_time()
    result = action(*arguments)
    spent.append(time.thread_time() - started)
    return result


def gather(index, first):
    shard = manifest.shards[index]
    design = timed(Design, manifest, len(manifest.shards))
    gatherer = timed(Gatherer, design, index, shard.split, first)
    for batch in shards.batches(dataset.path(shard.file), manifest.compression, dataset.schema):
        timed(gatherer.add, batch)
    return timed(gatherer.result)


def write(tallies):
    from genobeam.report import page

    places = Places.of(manifest, [dataset.coordinates])
    summary = Summary.of(manifest, tallies, places, plan_file.dropped_of(dataset))
    return page.render(summary, list(findings.warnings(summary)))


firsts = [0, *accumulate(shard.records for shard in manifest.shards[:-1])]
timed(write, [gather(index, first) for index, first in enumerate(firsts)])
print(sum(spent))
