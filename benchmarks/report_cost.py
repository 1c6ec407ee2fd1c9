"""Prints the CPU seconds that report.html added to a dataset's build: gathering, and the page."""

import argparse
import time
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from genobeam.dataset import plan_file
from genobeam.dataset.stored import StoredDataset
from genobeam.report import findings, page
from genobeam.report.places import Places
from genobeam.report.summary import SummaryAccumulator
from genobeam.validation.read_back import tf_batches

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset", type=Path)
dataset = StoredDataset.open(str(parser.parse_args().dataset))
manifest, spent = dataset.manifest, []


def timed(action, *arguments):
    started = time.thread_time()
    result = action(*arguments)
    spent.append(time.thread_time() - started)
    return result


def observe(index):
    shard = manifest.shards[index]
    observer = timed(timed(SummaryAccumulator, manifest, starts).observer, index)
    for batch in tf_batches(dataset.path(shard.file), manifest.compression, dataset.schema):
        timed(observer.add, batch)
    return timed(observer.result)


def write(parts):
    accumulator = SummaryAccumulator(manifest, starts)
    for part in parts:
        accumulator.merge(part)
    dropped = plan_file.table_of(dataset, "dropped")
    found = Places.of(manifest, [dataset.coordinates], dropped, {})
    summary = replace(accumulator.finish(manifest), places=found)
    return page.render(summary, list(findings.warnings(summary)))


firsts = accumulate((shard.records for shard in manifest.shards), initial=0)
starts = [(shard.split, next(firsts)) for shard in manifest.shards]
timed(write, [observe(index) for index in range(len(starts))])
print(sum(spent))
