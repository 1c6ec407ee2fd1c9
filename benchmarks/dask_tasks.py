"""Shows that Dask's scheduler holds a large job: the real stages, with tasks that do nothing.

    python benchmarks/dask_tasks.py [TASKS]

Half of the tasks stand for writing and half for validating. The scheduler, the client and 16
worker threads all share this process, on loopback, so its time and memory cover all three.
"""

import gc
import resource
import sys
import time
from unittest import mock

import dask
import distributed

from genobeam.dataset.manifest import ShardInfo
from genobeam.jobs.stages import COMMIT, VALIDATE, WRITE, Validated, Written
from genobeam.jobs.staging import StagedJob
from genobeam.pipeline.runners.dask import map_stages

TASKS = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
SHARDS = TASKS // 2


def write(staged, index, advance):
    name = f"tfrecords/train-{index}.tfr"
    info = ShardInfo(file=name, size=1, sha256=f"{index:064x}", split="train", records=1)
    return Written(index, info, kept=False)


def validate(staged, written, advance):
    return Validated(written.index, 1, written.info.sha256)


def commit(staged, validated, advance):
    assert sorted(shard.number for shard in validated) == list(range(SHARDS))
    return "done"


def main():
    sizes = {"preparations": 0, "shards": SHARDS, "needs_tensorflow": False}
    staged = StagedJob(None, None, "", None, None, "", **sizes)
    where = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    gc.set_threshold(100_000)  # as the genobeam command does
    with (
        mock.patch.object(WRITE, "task", write),
        mock.patch.object(VALIDATE, "task", validate),
        mock.patch.object(COMMIT, "task", commit),
        mock.patch.object(StagedJob, "load", mock.MagicMock()),
        dask.config.set({"distributed.worker.profile.enabled": False}),
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=8, processes=False, memory_limit=0, **where
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        started = time.process_time()
        for done, _ in enumerate(map_stages(client, staged, lambda *_: None, lambda: None), 1):
            if done % 5000 == 0:
                print(f"{done:,} tasks done at {time.process_time():.0f} CPU s", flush=True)
        seconds = time.process_time() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{seconds:.0f} CPU s, {seconds / TASKS * 1000:.1f} ms a task; peak memory {peak:.1f} GB")


if __name__ == "__main__":
    main()
