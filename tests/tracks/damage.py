"""Reads damaged copies of a bigWig, in a process of its own since the reader can abort.

    damage.py FILE TRIALS

Prints a line for each copy: what was done, and `same`, `refused`, `warned` or `WRONG`.
"""

import random
import struct
import sys
from pathlib import Path

import numpy as np
import pybigtools
import xxhash

from genobeam import storage
from genobeam.errors import InputError
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import InputFile
from genobeam.intervals import Spans
from genobeam.tracks.binning import Binner, Grid, Rules, TrackWindows
from genobeam.tracks.formats import open_track
from genobeam.tracks.spec import Track, TrackSpec


def copies(data, trials):
    """Most flips go to the header and the trees, which have no checksum."""
    pick = random.Random(0)
    zooms, names, _, index = struct.unpack_from("<HQQQ", data, 6)
    index_end = struct.unpack_from("<Q", data, 72)[0] if zooms else len(data)
    parts = [(0, 64), (names, names + 80), (index, index + 110), *[(index, index_end)] * 3]
    for trial in range(trials):
        at = pick.randrange(*pick.choice([*parts, (0, len(data))]))
        if trial % 10 == 0:
            yield f"cut at {at}", data[:at]
        elif trial % 10 == 1:
            yield f"zeros at {at}", (data[:at] + bytes(512) + data[at + 512 :])[: len(data)]
        else:
            bit = pick.randrange(8)
            yield f"bit {bit} at {at}", data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def main(source, trials):
    lengths = pybigtools.open(str(source)).chroms()
    contigs = Contigs(tuple(lengths), np.array([*lengths.values()]))
    grid = Grid(contigs, 2, 16, Spans.union(), Spans.union())
    windows = [
        (contig, start)
        for contig, length in enumerate(contigs.lengths)
        for start in range(0, length - 32, max(33, length // 60))
    ]
    path = source.with_name("damaged.bw")
    spec = TrackSpec(identifier="t", file=str(path), sum_stat="sum", strand_pair=0)

    def read(data):
        path.write_bytes(data)
        file = InputFile(
            str(path), len(data), xxhash.xxh3_128_hexdigest(data), storage.stat(str(path)).stamp
        )
        wanted = TrackWindows(grid, Rules("baskerville"), [Track(spec, file)], *np.array(windows).T)
        with open_track(Track(spec, file), contigs) as track:
            list((binner := Binner(wanted, grid.width)).fill({0: track}))
            return binner.binned.values[:, 0], track.match.held.sum()

    right, held = read(source.read_bytes())
    assert right.any()
    for name, data in copies(source.read_bytes(), trials):
        try:
            found, count = read(data)
        except InputError as error:
            print(name, "refused" if str(path) in str(error) else "WRONG", flush=True)
            continue
        outcome = "same" if (found == right).all() else "warned" if count < held else "WRONG"
        print(name, outcome, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
