"""Runs a function on two ranks, which meet through a file and then talk on loopback."""

import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import torch

RANKS = 2
SECONDS = 400


def on_two_ranks(function, scratch, kill_when=None):
    """What `function(rank)` returned on each, unless they are killed once `kill_when()` is true."""
    folder = Path(tempfile.mkdtemp(dir=scratch))

    def run(rank):
        os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(RANKS))
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        torch.set_num_threads(1)
        meeting = f"file://{folder}/meeting"
        torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=RANKS)
        (folder / f"{rank}.json").write_text(json.dumps(function(rank)))
        torch.distributed.barrier()

    context = multiprocessing.get_context("fork")  # which spares each rank the libraries' imports
    processes = [context.Process(target=run, args=(rank,)) for rank in range(RANKS)]
    for process in processes:
        process.start()
    deadline = time.monotonic() + SECONDS
    while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
        if any(process.exitcode for process in processes) or (kill_when and kill_when()):
            break
        time.sleep(0.01)
    for process in processes:
        process.kill()
        process.join()
    if kill_when:
        return None
    assert [process.exitcode for process in processes] == [0] * RANKS
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]
