"""Targets against per-base arithmetic, and the build's own validation against both."""

from types import SimpleNamespace

import numpy as np
import pyBigWig
import pytest
from helpers import build, manifest, raw_records, write_bigwig, write_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from tracks import per_base
from tracks.binned import opened
from tracks.per_base import assert_rounds_to, built_targets, coverage, expected, inputs, write_bases

import genobeam
from genobeam.errors import InputError, ValidationError
from genobeam.inputs.contigs import Contigs
from genobeam.intervals import Spans
from genobeam.tracks import bin_cache, binning
from genobeam.tracks.binning import Grid
from genobeam.tracks.spec import TRANSFORMS, Track, TrackSpec
from genobeam.validation import plain_targets

LENGTHS = {"a": 700, "b": 450}
EXAMPLES = settings.default.max_examples
STATISTICS = [(name, stat) for name, rules in TRANSFORMS.items() for stat in rules.statistics]


def _regions(draw, most):
    """Regions for each contig that do not touch."""
    regions = {}
    for name, length in LENGTHS.items():
        edges = sorted(draw(st.sets(st.integers(0, length), max_size=2 * most)))
        regions[name] = list(zip(edges[::2], edges[1::2], strict=False))
    return regions


@st.composite
def worlds(draw, transform, stat):
    pick = lambda *values: draw(st.sampled_from(values))  # noqa: E731
    takes_negatives = stat in ("sum", "mean", "avg", "max", "median")
    sign = pick(1, 1, -1)  # -1 is a minus strand stored as negatives
    track = {
        "sum_stat": stat,
        "scale": sign * pick(1, 0.3, 2.5, 1e-3, 1e-7, 1e5),
        "clip": pick(None, 3.3, 400),
        "clip_soft": pick(None, 0.7, 32),
    }
    shape = {"gaps": pick(0, 0.2, 0.9), "size": pick(10, 0.01, 1e3, 1e6), "run": pick(12, 1, 90)}
    shape["signed"] = takes_negatives and pick(False, True)
    seed = draw(st.integers(0, 1000))
    values = {n: sign * coverage(size, seed + size, **shape) for n, size in LENGTHS.items()}
    values["a"][5] = 0  # pyBigWig cannot read back a file with no value at all
    bins, width = pick(8, 12, 3, 1), pick(16, 32, 25, 1)
    windows = set()
    for name, length in LENGTHS.items():
        for middle in draw(st.lists(st.integers(0, length - 1), min_size=1, max_size=2)):
            steps = [at for at in (middle, middle + width, middle + 3 * width) if at < length]
            windows |= {(name, at - bins * width // 2) for at in steps}
    return SimpleNamespace(
        track=track,
        values=values,
        bins=bins,
        width=width,
        windows=sorted(windows),
        transform=transform,
        blacklist=_regions(draw, pick(0, 2)),
        unmappable=_regions(draw, 3),
        unmappable_clip=pick(1, 0.5, 0.25, 0),
        interpolate=pick(False, False, True),
        decimals=pick(None, None, 2, 0),
        dtype=pick("float16", "float16", "float32"),
    )


def _expected(world, name, start, values=None):
    return expected(
        (values or world.values)[name],
        *(start, world.bins, world.width, world.track, world.transform),
        interpolate=world.interpolate,
        blacklist=world.blacklist[name],
        unmappable=world.unmappable[name],
        unmappable_clip=world.unmappable_clip,
        saturates=world.dtype == "float16",
    )


def _binned(file, spec, grid, rules, contig, start):
    """The (windows, bins) of an open file."""
    wanted = binning.TrackWindows(grid, rules, [Track(spec, None)], contig, start)
    list((binner := binning.Binner(wanted, grid.width)).fill({0: file}))
    return binner.binned.values[:, 0]


def _grid(world):
    contigs = Contigs(tuple(LENGTHS), np.array([*LENGTHS.values()]))

    def spans(regions, widen):
        rows = [(contigs.find(n), a - widen, b + widen) for n in regions for a, b in regions[n]]
        return Spans.union(*contigs.on_axis(*np.array(rows, int).reshape(-1, 3).T))

    masks = spans(world.blacklist, 20), spans(world.unmappable, 0)
    return Grid(contigs, world.bins, world.width, *masks)


@pytest.mark.parametrize(("transform", "stat"), STATISTICS)
@settings(max_examples=EXAMPLES // 8)
@given(data=st.data())
def test_bins_equal_per_base_arithmetic_and_pass_validation(
    tmp_path_factory, transform, stat, data
):
    world = data.draw(worlds(transform, stat))
    path = write_bases(tmp_path_factory.mktemp("track") / "t.bw", world.values)
    spec = TrackSpec(identifier="t", file=str(path), strand_pair=0, **world.track)
    spec = TRANSFORMS[transform].with_sign_first(spec)
    grid = _grid(world)
    contig, start = np.array([(grid.contigs.find(name), at) for name, at in world.windows]).T
    is_half = world.dtype == "float16"
    for exact in {False, is_half}:
        options = world.interpolate, world.decimals, world.unmappable_clip, world.dtype
        rules = binning.Rules(transform, exact, *options, saturates=is_half)
        with opened(path, grid.contigs) as file:
            targets = _binned(file, spec, grid, rules, contig, start)
            for at, stored in enumerate(targets):
                if not exact:
                    assert_rounds_to(stored, _expected(world, *world.windows[at]), world.decimals)
                low, high = plain_targets.bounds(file, spec, grid, rules, contig[at], start[at])
                assert ((low <= stored) & (stored <= high)).all()
                alone = _binned(file, spec, grid, rules, contig[at : at + 1], start[at : at + 1])
                assert alone.tobytes() == stored.tobytes()


@settings(max_examples=EXAMPLES // 10)
@given(data=st.data(), crop=st.sampled_from([0, 7]))
def test_a_stranded_build_equals_per_base_arithmetic(tmp_path_factory, data, crop):
    world = data.draw(worlds(*data.draw(st.sampled_from(STATISTICS))))
    folder, span = tmp_path_factory.mktemp("world"), world.bins * world.width
    sources = [world.values, {name: values[::-1] for name, values in world.values.items()}]
    track = {name: value or "" for name, value in world.track.items()}
    files = [write_bases(folder / f"{at}.bw", values) for at, values in enumerate(sources)]
    tracks = [track | {"file": files[at % 2], "strand_pair": p} for at, p in enumerate((1, 0, 2))]
    rows = []
    for number, (name, at) in enumerate(world.windows):
        is_minus = number % 2 == 1 and at + span // 2 > 0
        site = at + (span - 1 - span // 2 if is_minus else span // 2)
        rows.append((name, site, site + 1, "x", 0, "+-"[is_minus]))
    options = inputs(folder, LENGTHS | {"c": 9}, tracks, rows)
    for mask in ("blacklist", "unmappable"):
        regions = [(n, *pair) for n, pairs in getattr(world, mask).items() for pair in pairs]
        options[mask] = write_rows(folder / f"{mask}.bed", regions or [("c", 0, 1)])
    for name in ("transform", "interpolate", "decimals", "unmappable_clip"):
        options[name] = getattr(world, name)
    kept = {
        (name, at): marked
        for name, at in world.windows
        if not (
            marked := per_base.unmappable(world.unmappable[name], at, world.bins, world.width)
        ).all()
    }
    options |= {"length": span + 2 * crop, "crop": crop, "bin": world.width, "stranded": True}
    options |= {"store_unmappable": True, "unmappable_max": 1, "clip": "hard"}
    options["target_dtype"] = world.dtype
    if not kept:
        with pytest.raises(InputError):
            build(**options)
        return
    build(**options)

    records = raw_records(folder / "out")
    assert sorted((r["chrom"].decode(), r["start"] + crop) for r in records) == sorted(kept)
    for record in records:
        name, start = record["chrom"].decode(), record["start"] + crop
        step, order = (-1, (1, 0, 0)) if record["strand"] == b"-" else (1, (0, 1, 0))
        columns = [_expected(world, name, start, sources[at])[::step] for at in order]
        stored = per_base.targets_of(record, 3, world.dtype)
        assert_rounds_to(stored, np.stack(columns, 1), world.decimals)
        assert record["umap"] == kept[name, start][::step].tobytes()


@pytest.mark.parametrize(
    "name",
    [
        "bigtools_valid.bigWig",
        "deepTools_bamCoverage_result4.bw",
        "deepTools_mappability.bw",
        "deepTools_test1.bw.bw",
        "deepTools_test_paired2.bw",
        "pyBigWig_test.bw",
    ],
)
def test_other_tools_bigwigs_equal_per_base_arithmetic(reference, name):
    path = str(reference / "bigwigs" / name)
    with pyBigWig.open(path) as source:
        lengths = source.chroms()
        runs = {name: source.intervals(name) for name in lengths}
        ends = {name: found[-1][1] for name, found in runs.items() if found}
        values = {
            name: np.array(source.values(name, 0, min(end + 2048, lengths[name]), numpy=True), "f8")
            for name, end in ends.items()
        }
    contigs = Contigs(tuple(lengths), np.array([*lengths.values()]))
    grid = Grid(contigs, 16, 128, Spans.union(), Spans.union())
    windows = [(n, at) for n in ends for at in range(runs[n][0][0] - 77, ends[n], 2048)]
    contig, start = np.array([(contigs.find(name), at) for name, at in windows]).T
    rules = binning.Rules("baskerville", dtype="float32")
    for stat, scale in [("sum", 1), ("mean", 0.001), ("max", 1), ("median", 1), ("sum_sqrt", 0.3)]:
        track = {"sum_stat": stat, "scale": scale}
        with opened(path, contigs) as file:
            spec = TrackSpec(identifier="t", file=path, strand_pair=0, **track)
            found = _binned(file, spec, grid, rules, contig, start)
        assert found.any() or stat == "median"
        assert_rounds_to(found, [expected(values[n], at, 16, 128, track) for n, at in windows])


@pytest.fixture
def job(tmp_path, cache):
    files = [write_bases(tmp_path / f"{n}.bw", {"a": coverage(2048, n)}) for n in range(2)]
    tracks = [{"file": file, "sum_stat": "sum_sqrt", "scale": 0.5} for file in files]
    return inputs(tmp_path, {"a": 2048}, tracks) | {"length": 512, "bin": 32}


def _plant(patch, fault):
    read, values = bin_cache.BinCache.read, binning.Binner._values
    if fault == "scale":
        patch.setattr(
            binning.Binner,
            "_values",
            lambda self, file, track, *more: values(
                self, file, track.model_copy(update={"scale": 0.505}), *more
            ),
        )
        return
    change = {
        "bin off by one": lambda values: np.roll(values, 1, axis=1),
        "swapped tracks": lambda values: values[..., ::-1].copy(),
        "swapped windows": lambda values: values[::-1],
        "two float16 steps": lambda values: (values.view("u2") + 2).view("f2"),
    }[fault]
    patch.setattr(bin_cache.BinCache, "read", lambda *arguments: change(read(*arguments)))


@pytest.mark.parametrize("bit_compatible", [False, True])
@pytest.mark.parametrize(
    "fault", ["bin off by one", "swapped tracks", "swapped windows", "two float16 steps", "scale"]
)
def test_a_build_catches_a_planted_fault(job, monkeypatch, fault, bit_compatible):
    _plant(monkeypatch, fault)
    with pytest.raises(ValidationError, match=r"track '\d.bw' is .* where its file gives"):
        build(**job, bit_compatible=bit_compatible)
    assert not (job["out"] / "manifest.json").exists()


@pytest.mark.parametrize("fault", ["bin off by one", "swapped tracks", "scale"])
def test_deep_validation_catches_a_fault_that_the_build_let_through(job, cli, fault):
    with pytest.MonkeyPatch.context() as patch:
        _plant(patch, fault)
        patch.setattr(plain_targets, "bounds", lambda *_: np.repeat([[-np.inf], [np.inf]], 16, 1))
        build(**job)
    result = cli("validate", job["out"], "--deep")
    assert result.status == 1
    assert "where its file gives" in result.out + result.err


@pytest.mark.parametrize("asked", [{"target_dtype": "float16"}, {"bit_compatible": True}])
def test_where_float16_is_asked_for_extreme_values_are_pooled_and_then_limited(
    tmp_path, cli, asked
):
    values = [4e5, -4e5, np.nan, np.inf, -np.inf, -3]
    runs = [("a", 8 * at, 8 * at + 2, value) for at, value in enumerate(values)]
    runs += [("a", 48, 49, np.inf), ("a", 49, 50, -np.inf), ("a", 56, 57, 1e5), ("a", 57, 58, -1e5)]
    file = write_bigwig(tmp_path / "t.bw", {"a": 64}, runs)
    tracks = [
        {"identifier": "small", "file": file, "sum_stat": "mean", "scale": 0.01},
        {"identifier": "large", "file": file, "sum_stat": "max", "scale": 1},
    ]
    options = inputs(tmp_path, {"a": 64}, tracks) | asked
    found = built_targets(2, **options, length=64, bin=8)["a", 0]

    top = 65504
    assert_rounds_to(found[:, 0], [1000, -1000, 0, top, -top, -0.0075, 0, 0])
    assert found[:, 1].tolist() == [top, 0, 0, top, 0, 0, top, top]
    assert manifest(options["out"])["saturated"] == [2, 4]
    assert any("small (2), large (4)" in line for line in manifest(options["out"])["warnings"])
    assert cli("validate", options["out"], "--deep").status == 0


@pytest.mark.parametrize(
    ("transform", "stat"),
    [("baskerville", "sum_sqrt"), ("borzoi", "mean_sqrt"), ("basenji2", "peak")],
)
def test_an_undefined_transform_names_the_track_and_the_place(tmp_path, cli, transform, stat):
    file = write_bigwig(tmp_path / "t.bw", {"a": 256}, [("a", 0, 8, 1), ("a", 200, 208, -5)])
    tracks = [{"identifier": "minus", "file": file, "sum_stat": stat}]
    options = inputs(tmp_path, {"a": 256}, tracks) | {"transform": transform}
    result = cli("build", *per_base.flags(options), "--length", 64, "--bin", 8)
    assert result.status == 2
    assert "'minus'" in result.err
    assert "a:200" in result.err
    assert not (options["out"] / "manifest.json").exists()


@pytest.mark.parametrize("transform", [name for name in TRANSFORMS if not TRANSFORMS[name].heads])
def test_the_inverse_transform_gives_back_pooled_coverage(tmp_path, transform):
    values = coverage(512, size=3)
    file = write_bases(tmp_path / "t.bw", {"a": values})
    stats = [stat for stat in TRANSFORMS[transform].statistics if stat != "peak"]
    tracks = [{"file": file, "sum_stat": stat, "scale": 0.3, "clip_soft": 1} for stat in stats]
    tracks = [track | {"identifier": track["sum_stat"]} for track in tracks]
    options = inputs(tmp_path, {"a": 512}, tracks) | {"transform": transform}
    found = built_targets(len(stats), **options, length=512, bin=16)["a", 0]

    rows = np.nan_to_num(values).reshape(-1, 16)
    pools = [stat.split("_")[0].replace("avg", "mean") for stat in stats]
    pooled = np.stack([getattr(np, pool)(rows, axis=1) for pool in pools], 1)
    dataset = genobeam.open_dataset(options["out"])
    np.testing.assert_allclose(dataset.inverse_transform(found), pooled, rtol=4e-3)
    one = dataset.inverse_transform(found[None, :, 1:2], tracks=["mean"])
    np.testing.assert_allclose(one, pooled[None, :, 1:2], rtol=4e-3)
