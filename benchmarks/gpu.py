"""What scoring and reading cost beside Enformer on a GPU. It needs enformer-pytorch.

    python benchmarks/gpu.py --work /tmp/work

The weights are random. The 5,313 tracks are links to 64 simulated files, each at its own scale.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from enformer_pytorch import Enformer
from simulated import LETTERS, write_table, write_track

import genobeam
from genobeam.predict.calling import Caller
from genobeam.predict.models import find_model
from genobeam.predict.scores import SCORES, ScoredTrack, Scorer, Untransform
from genobeam.tracks.spec import TrackSpec

LENGTH, SPAN, BINS, TRACKS, WINDOWS, BATCH = 196_608, 114_688, 896, 5313, 256, 2


def enformer():
    return Enformer.from_hparams(output_heads={"human": TRACKS})


def build(work):
    (work / "links").mkdir(parents=True, exist_ok=True)
    size = (WINDOWS + 2) * SPAN
    bases = np.random.default_rng(0).choice(LETTERS, size)
    (work / "genome.fa").write_bytes(b">chr1\n" + bases.tobytes() + b"\n")
    files = [work / f"track{n}.bw" for n in range(64)]
    for seed, path in enumerate(files):
        write_track(path, {"chr1": size}, seed, background=(0.01, 0.03, 0.1, 0.3)[seed % 4])
    links = [work / "links" / f"{n}.bw" for n in range(TRACKS)]
    for n, link in enumerate(links):
        link.unlink(missing_ok=True)
        link.symlink_to(files[n % len(files)])
    write_table(work / "targets.txt", links, scale_step=1e-4)
    rows = (f"chr1\t{n * SPAN}\t{(n + 1) * SPAN}\ttrain\n" for n in range(1, WINDOWS + 1))
    (work / "rows.bed").write_text("".join(rows))
    genobeam.build(
        fasta=work / "genome.fa",
        targets=work / "targets.txt",
        intervals=work / "rows.bed",
        preset="enformer",
        transform="baskerville",
        out=work / "dataset",
    )


def training(dataset):
    """Times an epoch with AdamW in bfloat16, from the start of the loader's workers."""
    model = enformer().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def rate(batches):
        start, count = time.perf_counter(), 0
        for batch in batches:
            sequence, target = (batch[name].cuda(non_blocking=True) for name in options["features"])
            with torch.autocast("cuda", torch.bfloat16):
                predicted = model(sequence)["human"]
            torch.nn.functional.poisson_nll_loss(predicted.float(), target, False).backward()
            optimizer.step()
            optimizer.zero_grad()
            count += len(sequence)
        torch.cuda.synchronize()
        return count / (time.perf_counter() - start)

    options = {"features": ["sequence", "target"], "reverse_complement": True, "shift": 3}
    reader = dataset.torch("train", batch_size=BATCH, shuffle=True, **options)
    held = {name: values.cuda() for name, values in next(iter(reader)).items()}
    rate([held] * 5)
    print(f"Records a second, with one batch kept on the GPU: {rate([held] * 64):.1f}")
    for workers in (0, 2):
        loading = {"num_workers": workers, "pin_memory": True}
        streamed = genobeam.torch_loader(reader, batch_size=None, **loading)
        records = dataset.records("train", **options)
        fetched = genobeam.torch_loader(records, batch_size=BATCH, shuffle=True, **loading)
        print(f"With {workers} workers: .torch {rate(streamed):.1f}, .records {rate(fetched):.1f}")


def scoring(dataset):
    """Times one SNV on one strand, which takes two calls of the model."""
    model = find_model(f"{Path(__file__).resolve()}:enformer", "gpu")
    caller = Caller(model, "forward", False, LENGTH, None)
    columns = [ScoredTrack("", "", at, at) for at in range(TRACKS)]
    undo = Untransform("baskerville", [TrackSpec(**track) for track in dataset.tracks])
    scorer = Scorer(SCORES, "human", columns, undo, LENGTH, BINS, "baskerville", "average")
    times, records = [], dataset.records("train", features=["sequence"])
    for at in range(21):
        ref = records[at]["sequence"]
        alt = ref.copy()
        alt[scorer.index] = np.roll(ref[scorer.index], 1)
        start = time.perf_counter()
        before, after = ([each["human"]] for each in caller.call([ref, alt]))
        middle = time.perf_counter()
        scorer.score({}, {"sequence": before, "alt_sequence": after})
        times.append((middle - start, time.perf_counter() - middle))
    calls, scores = (1000 * statistics.median(each) for each in zip(*times, strict=True))
    print(f"A variant takes {calls:.0f} ms in the model, and {scores:.0f} ms for all five scores.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    work = parser.parse_args().work.resolve()
    if not (work / "dataset").exists():
        build(work)
    print(torch.cuda.get_device_name())
    training(genobeam.open_dataset(work / "dataset"))
    scoring(genobeam.open_dataset(work / "dataset"))
