"""What targets should be, worked out base by base in float64 with none of genobeam's code."""

import numpy as np
import pyBigWig
from helpers import NO_SPLITS, build, manifest, random_bases, raw_records, write_fasta, write_rows
from helpers import write_targets as write_table


def write_bases(path, contigs, zooms=0):
    """A bigWig from {contig: a value for each base}, with NaN left uncovered."""
    with pyBigWig.open(str(path), "w") as file:
        file.addHeader([(name, len(values)) for name, values in contigs.items()], maxZooms=zooms)
        for name, values in contigs.items():
            edges = np.flatnonzero(np.r_[True, values[1:] != values[:-1], True])
            kept = ~np.isnan(values[edges[:-1]])
            if len(starts := edges[:-1][kept].tolist()):
                ends, found = edges[1:][kept].tolist(), values[starts].tolist()
                file.addEntries([name] * len(starts), starts, ends=ends, values=found)
    return path


def coverage(length, seed=0, gaps=0.2, signed=False, size=10.0, run=12):
    random = np.random.default_rng(seed)
    values = random.normal(0, size, length) if signed else random.exponential(size, length)
    values[random.random(length) < 0.1] = 0
    values[random.random(length) < gaps] = np.nan
    values = np.repeat(values, random.integers(1, run + 1, length))[:length]
    return values.astype(np.float32).astype(np.float64)


def unmappable(regions, start, bins, width):
    marked = np.zeros(bins, bool)
    for first, last in regions:
        a, b = max(first - start, 0), min(last - start, bins * width)
        if a < b:
            low, high = a // width, -(-b // width)
            spares_first = (low + 1) * width - a < 0.1 * width
            spares_last = b - (high - 1) * width < 0.1 * width
            marked[low + spares_first : high - spares_last] = True
    return marked


def expected(values, start, bins, width, track, transform="baskerville", **options):
    """One track's bins over the labelled span that begins at `start`, before any decimals."""
    if (scale := track.get("scale") or 1) < 0:
        values, track = -values, track | {"scale": -scale}
    positions = np.arange(start, start + bins * width)
    inside = (positions >= 0) & (positions < len(values))
    bases = np.where(inside, values[positions.clip(0, len(values) - 1)], 0)
    if options.get("interpolate"):
        known = ~np.isnan(bases)
        places = [start - 1, *positions[known], positions[-1] + 1]
        bases = np.interp(positions, places, [0, *bases[known], 0])
    bases = np.nan_to_num(bases, nan=0, posinf=1e30, neginf=-1e30)
    baseline = np.percentile(bases, 10 if transform == "basenji2" else 50) if bins >= 8 else 0
    for first, last in options.get("blacklist", ()):
        hit = inside & (positions >= first - 20) & (positions < last + 20)
        held = bases[hit].clip(-abs(baseline), abs(baseline))
        bases[hit] = baseline if transform == "basenji2" else held
    y = _transformed(bases.reshape(bins, width), track, transform)
    if options.get("saturates"):
        y = y.clip(-65504, 65504)
    if (share := options.get("unmappable_clip", 1)) < 1:
        marked = unmappable(options["unmappable"], start, bins, width)
        rounded = y.astype("f2").astype("f8") if options.get("saturates") else y
        y[marked] = np.minimum(y[marked], np.quantile(rounded, share))
    return y


def _transformed(rows, track, transform):
    scale, soft, clip = track.get("scale") or 1, track.get("clip_soft"), track.get("clip")
    current = transform == "baskerville"
    rows = rows * scale if current else rows
    total, mean = rows.sum(axis=1), rows.mean(axis=1)

    def root(x):
        return np.sqrt(1 + x) - 1 if current else x**0.75

    with np.errstate(invalid="ignore"):
        y = {
            "sum": total,
            "mean": mean,
            "avg": mean,
            "max": rows.max(axis=1),
            "median": np.median(rows, axis=1),
            "peak": np.minimum(np.sqrt(4 * mean), 1),
            "sum_sqrt": root(total),
            "mean_sqrt": root(mean),
            "avg_sqrt": root(mean),
            "sum_exp75": (1 + total) ** 0.75 - 1,
        }[track["sum_stat"]]
        if soft:
            softened = soft - 1 + np.sqrt(y - soft + 1) if current else soft + np.sqrt(y - soft)
            y = np.where(y > soft, softened, y)
    if clip:
        y = y.clip(0 if transform == "basenji2" else -clip, clip)
    return y if current else y * scale


def assert_rounds_to(stored, exact, decimals=None):
    """Half a float16 step is 2**-11 of a value; decimals round twice more."""
    if stored.dtype == np.float32:
        margin = 0 if decimals is None else 0.501 * 10**-decimals
        np.testing.assert_allclose(stored, exact, rtol=2**-22, atol=1e-12 + margin)
    elif decimals is None:
        np.testing.assert_allclose(stored.astype("f8"), exact, rtol=1.001 * 2**-11, atol=1e-7)
    else:
        np.testing.assert_allclose(stored.astype("f8"), exact, 2**-9, 0.501 * 10**-decimals)
        assert (np.around(stored.astype("f4"), decimals).astype("f2") == stored).all()


def inputs(folder, lengths, tracks, rows=None):
    """Writes a genome, a targets table and any intervals; returns the options that name them."""
    genome = {name: random_bases(size, seed) for seed, (name, size) in enumerate(lengths.items())}
    options = {
        "fasta": write_fasta(folder / "genome.fa", genome),
        "targets": write_table(folder / "targets.txt", tracks),
        "out": folder / "out",
    }
    if rows is not None:
        options["intervals"] = write_rows(folder / "rows.bed", rows)
    return options | NO_SPLITS


def flags(options):
    words = []
    for name, value in options.items():
        words += ["--" + name.replace("_", "-"), *([] if value is True else [value])]
    return words


def built_targets(tracks=1, **options):
    """Builds, and gives {(contig, stored start): (bins, tracks)} as TensorFlow reads it."""
    build(**options)
    dtype = manifest(options["out"])["schema"]["features"]["target"]["dtype"]
    return {
        (record["chrom"].decode(), record["start"]): targets_of(record, tracks, dtype)
        for record in raw_records(options["out"])
    }


def targets_of(record, tracks, dtype="float16"):
    return np.frombuffer(record["target"], dtype).reshape(-1, tracks)
