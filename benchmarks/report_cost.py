"""Prints the CPU seconds that report.html added to a dataset's build: gathering, and the page."""

import argparse
import time
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

from genobeam.dataset import plan_file
from genobeam.dataset.stored import StoredDataset
from genobeam.report import findings, page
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
    observer = timed(timed(SummaryAccumulator, manifest, places).observer, index)
    for batch in tf_batches(dataset.path(shard.file), manifest.compression, dataset.schema):
        timed(observer.add, batch)
    return timed(observer.result)


def write(parts):
    accumulator = SummaryAccumulator(manifest, places)
    for part in parts:
        accumulator.merge(part)
    dropped = plan_file.dropped_of(dataset)
    summary = accumulator.finish(manifest).with_plan([dataset.coordinates], dropped, {})
    return page.render(summary, list(findings.warnings(summary)))


firsts = accumulate((shard.records for shard in manifest.shards), initial=0)
places = [SimpleNamespace(split=shard.split, first=next(firsts)) for shard in manifest.shards]
timed(write, [observe(index) for index in range(len(places))])
print(sum(spent))
