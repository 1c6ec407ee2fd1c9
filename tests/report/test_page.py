import json
import os
import shlex
import shutil
import subprocess
import sys

import helpers
import numpy as np
import pytest
from report.pages import Page

MARKUP = "<img/src=x/onerror=alert(1)>&amp;"
LENGTHS = {"one": 4000, MARKUP: 2000}


def write_inputs(folder):
    """Forty rows of 100 bp. Those of valid are half N, and none of test has the class MARKUP."""
    folder.mkdir()
    first = helpers.random_bases(3000, 1) + (helpers.random_bases(40, 2) + "N" * 60) * 10
    contigs = {"one": first, MARKUP: helpers.random_bases(2000, 3, "ACCGGT")}
    rows = [
        ("one", at, at + 100, "train", MARKUP if at % 500 else "a") for at in range(0, 2000, 100)
    ]
    rows += [
        ("one", at, at + 100, "valid", MARKUP if at % 500 else "a") for at in range(3000, 4000, 100)
    ]
    rows += [(MARKUP, at, at + 100, "test", "a") for at in range(0, 1000, 100)]
    rows += [(MARKUP, 1980, 2000, "test", "a")]
    runs = {"empty": (0, 4000, 0), "high": (0, 1000, 9), "fine": (0, 500, 2)}
    for name, run in runs.items():
        helpers.write_bigwig(folder / f"{name}.bw", LENGTHS, [("one", *run), (MARKUP, 0, 1, 0)])
    names = {MARKUP: "empty", "high": "high"} | {f"fine{n}": "fine" for n in range(12)}
    tracks = [
        {"identifier": name, "file": f"{file}.bw", "clip": 5, "sum_stat": "mean"}
        | {"description": f"</script>{file}"}
        for name, file in names.items()
    ]
    return contigs, {
        "fasta": helpers.write_fasta(folder / "my genome.fa", contigs),
        "intervals": helpers.write_rows(folder / "rows.bed", rows),
        "targets": helpers.write_targets(folder / "targets.txt", tracks),
        "label_column": 5,
        "length": 100,
        "bin": 10,
        "edge": "drop",
        "records_per_shard": 7,
    }


WARNINGS = [
    f"1 track is zero in every bin of every record: {MARKUP}. "
    "Check the files, their contig names and the scale.",
    "1 track is clipped in most bins that are not zero: high (100%). Raise clip, or lower scale.",
    "11 tracks are a copy of another, apart from scale: fine1 of fine0, fine2 of fine0, fine3 of "
    "fine0, fine4 of fine0, fine5 of fine0 and 6 more. Check for a file that is listed twice.",
    f"A class is missing from a split: {MARKUP} from test.",
    "Many bases are unknown (N): 60% of valid (and most of 100% of its windows). "
    "Padding past a contig's end counts too; see build's --max-n and --edge.",
    "Dropped 1 of 41 rows: 1 (leaves its contig). dropped.tsv lists each.",
]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("faulty") / "inputs")


@pytest.fixture(scope="module")
def built(inputs, tmp_path_factory):
    out = tmp_path_factory.mktemp("built")
    helpers.build(out=out, **inputs[1])
    return out


@pytest.fixture(scope="module")
def page(built):
    return Page(built / "report.html")


@pytest.fixture
def copy(built, tmp_path):
    return shutil.copytree(built, tmp_path / "copy")


def test_the_verdict_comes_first_with_every_warning(page, built):
    assert helpers.manifest(built)["warnings"] == WARNINGS
    assert [name for name in page.text if name] == [
        *("verdict", "map", "splits", "labels", "tracks", "correlation", "examples", "provenance")
    ]
    assert page.text["verdict"].startswith(
        f"6 warnings to read before you train {' '.join(WARNINGS)} No base is in two splits."
    )


def test_a_sound_dataset_has_no_warning(demo):
    assert helpers.manifest(demo)["warnings"] == []
    assert Page(demo / "report.html").text["verdict"].startswith("No warnings")


def test_the_tables_hold_what_the_inputs_give(page, inputs):
    def gc(letters):
        return f"{sum(map(letters.count, 'GC')) / sum(map(letters.count, 'ACGT')):.1%}"

    one, other = inputs[0].values()
    assert [row[:6] for row in page.tables["splits"]] == [
        ["train", "20", "50.0%", "20", gc(one[:2000]), "0%"],
        ["valid", "10", "25.0%", "10", gc(one[3000:]), "60.0%"],
        ["test", "10", "25.0%", "10", gc(other[:1000]), "0%"],
    ]
    assert page.tables["labels"] == [
        ["5", MARKUP, "16 80.0%", "8 80.0%", "0 0%"],
        ["", "a", "4 20.0%", "2 20.0%", "10 100%"],
    ]
    rows = page.tables["tracks"]
    assert [row[:8] + row[-1:] for row in rows[:2]] == [
        ["0", MARKUP, "</script>empty", "0", "0", "0", "100%", "0%", "all zero"],
        ["1", "high", "</script>high", "1.25", "0", "5", "75.0%", "25.0%", "mostly clipped"],
    ]
    assert rows[-1][2:8] == ["</script>fine", "0.25", "0", "2", "87.5%", "0%"]
    assert rows[1][8] == "█··········▇"
    assert f"test:0 {MARKUP}:0..100 (+) label 1 (a) {other[20:80]}" in page.text["examples"]


def test_the_map_shows_what_was_left_out_and_why(page):
    assert "left out: leaves its contig (1)" in page.text["map"]
    paths = [found["d"] for name, tag, found in page.elements if (name, tag) == ("map", "path")]
    assert paths[-2:] == ["M0 0H0V12H100V0H200V0Z", "M0 0H198V12H200V0Z"]


def test_names_stay_text_and_nothing_is_fetched(page):
    tags = [tag for _, tag, _ in page.elements]
    assert ("img" in tags, tags.count("script")) == (False, 1)
    links = [v for _, _, found in page.elements for k, v in found.items() if k in ("src", "href")]
    assert links == ["data:,"]
    assert "url(" not in page.text[""]


def test_the_command_on_the_page_gives_the_same_fingerprint(page, built, inputs, cli, monkeypatch):
    monkeypatch.chdir(inputs[1]["fasta"].parent)
    words = shlex.split(page.text["provenance"].split("genobeam ")[1].split(" 17 inputs")[0])
    assert words[0] == "build"
    planned = cli("plan", *words[1:], "--json")
    assert planned.json["fingerprint"] == helpers.manifest(built)["fingerprint"]
    hashes = [found["hash"] for found in helpers.manifest(built)["inputs"].values()]
    assert [row[-1] for row in page.tables["provenance"]] == hashes


def test_the_page_is_the_same_wherever_it_is_built_and_is_not_checksummed(built, tmp_path):
    helpers.build(out=tmp_path / "out", **write_inputs(tmp_path / "moved")[1])
    assert (tmp_path / "out/report.html").read_bytes() == (built / "report.html").read_bytes()
    assert "report.html" not in (built / "manifest.json").read_text()


@pytest.mark.parametrize("name", ["built", "demo"])
def test_the_command_makes_the_page_that_the_build_made(name, request, cli, tmp_path):
    folder = request.getfixturevalue(name)
    assert cli("report", folder, "--out", tmp_path / "new/page.html").status == 0
    assert (tmp_path / "new/page.html").read_bytes() == (folder / "report.html").read_bytes()


def test_warnings_and_distances_reach_the_terminal_and_json(copy, cli):
    result = cli("report", copy, "--json")
    said = [line for line in result.err.splitlines()[1:] if not line.startswith("Reading: ")]
    assert said == [f"Warning: {warning}" for warning in WARNINGS]  # a slow run shows progress too
    found = result.json
    assert (found["report"], found["warnings"]) == (str(copy / "report.html"), WARNINGS)
    assert (found["leakage"], list(found["distances"])) == ([], ["valid", "test"])
    assert found["distances"]["test"]["distance"] > found["distances"]["test"]["baseline"] > 0
    assert cli("validate", copy).status == 0


def test_a_dataset_lies_at_no_distance_from_itself_and_far_from_another(copy, built, demo, cli):
    same = cli("report", copy, "--against", built, "--json").json["against"]
    assert same["train"]["distance"] == 0 < same["train"]["baseline"]
    assert (same["valid"], same["test"]) == (None, None)
    other = cli("report", copy, "--against", demo, "--json").json["against"]
    page = Page(copy / "report.html")
    assert [row[:3] for row in page.tables["against"]] == [
        [split, str(count), f"{helpers.manifest(demo)['splits'][split]:,}"]
        for split, count in (("train", 20), ("valid", 10), ("test", 10))
    ]
    assert page.tables["against"][0][7] == f"{other['train']['distance']:.3g}" != "0"
    assert "windows of different lengths" in page.text["against"]


@pytest.mark.parametrize("name", ["report.html", "manifest.json", "tfrecords"])
def test_nothing_but_a_report_is_replaced(copy, cli, name):
    (copy / "report.html").write_text("<!doctype html>My genobeam report")
    before = {path: path.read_bytes() for path in copy.glob("*.*")}
    result = cli("report", copy, *["--out", copy / name] * (name != "report.html"))
    assert (result.status, result.err) == (
        2,
        f"Error: {copy / name} is not a report that genobeam wrote, so it will not be replaced. "
        "Move it, or name another file with --out.\n",
    )
    assert {path: path.read_bytes() for path in copy.glob("*.*")} == before


def test_a_build_replaces_its_own_report_and_spares_a_users(copy, inputs):
    helpers.build(out=copy, overwrite=True, **inputs[1] | {"bin": 20})
    assert "in bins of 20 bp" in (copy / "report.html").read_text()
    (copy / "report.html").write_text("mine")
    helpers.build(out=copy, overwrite=True, **inputs[1])
    assert (copy / "report.html").read_text() == "mine"
    assert helpers.manifest(copy)["warnings"] == WARNINGS


def test_a_read_only_dataset_points_to_out(copy):
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("root needs setpriv to give up its right to write anywhere")
    plain = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    command = [*plain * (os.geteuid() == 0), *helpers.COMMAND, "report", copy]
    copy.chmod(0o555)
    result = subprocess.run(command, capture_output=True, text=True)
    copy.chmod(0o755)
    assert (result.returncode, result.stderr) == (
        2,
        f"Error: {copy}/report.html cannot be written: the folder is read-only. "
        "Name another file with --out.\n",
    )


def test_a_damaged_shard_is_named_and_the_old_page_stays(copy, built, cli):
    (copy / "tfrecords/valid-1.tfr").write_bytes(b"")
    result = cli("report", copy)
    assert (result.status, "valid-1.tfr is empty" in result.err) == (1, True)
    assert (copy / "report.html").read_bytes() == (built / "report.html").read_bytes()


def test_planning_imports_nothing_that_draws(inputs):
    code = (
        "import sys, genobeam.reading.dataset; from genobeam.pipeline.cli.main import main;"
        "main(['--help']); assert main(['plan', '--fasta', sys.argv[1], '--length', '64']) == 0;"
        "sys.exit('jinja2' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, inputs[1]["fasta"]], check=True)


def write_basenji(folder, rows):
    """As baskerville lays it out: 20 stored bases, the middle 10 labelled, and no manifest."""
    import tensorflow as tf

    (folder / "tfrecords").mkdir(parents=True)
    arrays = {"sequence": np.arange(20, dtype=np.uint8) % 4, "target": np.ones(2, np.float16)}
    example = tf.train.Example()
    for name, values in arrays.items():
        example.features.feature[name].bytes_list.value.append(values.tobytes())
    for split in {row[3] for row in rows}:
        with tf.io.TFRecordWriter(str(folder / f"tfrecords/{split}-0.tfr"), "ZLIB") as writer:
            for _ in range(sum(row[3] == split for row in rows)):
                writer.write(example.SerializeToString())
    sizes = {"seq_length": 20, "target_length": 2, "num_targets": 1, "pool_width": 5}
    (folder / "statistics.json").write_text(json.dumps(sizes | {"seq_1hot": True, "crop_bp": 5}))
    helpers.write_targets(folder / "targets.txt", [{"file": "a.bw", "sum_stat": "sum"}])
    helpers.write_rows(folder / "sequences.bed", rows)
    return folder


def test_a_basenji_dataset_is_audited_from_its_sequences_bed(tmp_path, cli):
    rows = [("a", 10, 20, "fold0"), ("b", 500, 510, "fold0"), ("a", 20, 30, "fold1")]
    folder = write_basenji(
        tmp_path / "old", [*rows, ("b", 516, 526, "fold1"), ("b", 10, 20, "fold1")]
    )
    assert cli("report", folder, "--json").json["warnings"] == [
        "Leakage: splits share bases. The split fold0 overlaps 2 fold1 windows "
        "(1 within the labelled span, and 0 within both labelled spans)."
    ]
    assert Page(folder / "report.html").tables["leakage"] == [
        ["fold1", "fold0", "0", "1", "2", "66.7%"],
        ["fold0", "fold1", "0", "1", "2", "100%"],
    ]

    (folder / "sequences.bed").unlink()
    assert cli("report", folder, "--json").json["leakage"] is None
    assert cli("convert", folder, "--out", tmp_path / "new").status == 0
    for made in (folder, tmp_path / "new"):
        assert "Leakage was not checked" in Page(made / "report.html").text["verdict"]


def test_variable_length_records_with_numeric_labels_are_reported(tmp_path, cli):
    fasta = helpers.write_fasta(tmp_path / "g.fa", {"c": "GGGA" + "N" * 6 + "AT" * 5000})
    rows = [
        ("c", 0, 4, "train", 0.5, 1),
        ("c", 4, 5, "train", 2.5, 0),
        ("c", 10, 10_001, "test", -1, 1),
    ]
    bed, out = helpers.write_rows(tmp_path / "rows.bed", rows), tmp_path / "out"
    helpers.build(
        fasta=fasta, intervals=bed, variable_length=True, label_column="5,6", max_n=1, out=out
    )
    page = Page(out / "report.html")
    assert page.tables["splits"] == [
        ["train", "2", "66.7%", "2", "75.0%", "50.0%", ""],
        ["test", "1", "33.3%", "1", "0%", "0%", "too few windows to tell"],
    ]
    assert page.tables["labels"] == [
        ["5", "mean lowest to highest", "1.5 0.5 to 2.5", "-1 -1 to -1"],
        ["6", "0", "1 50.0%", "0 0%"],
        ["", "1", "1 50.0%", "1 100%"],
    ]
    assert cli("report", out, "--out", tmp_path / "again.html").status == 0
    assert (tmp_path / "again.html").read_bytes() == (out / "report.html").read_bytes()


def test_a_drop_is_warned_of_once_and_a_few_dropped_tiles_not_at_all(tmp_path, cli):
    def warnings(name, *flags):
        flags += ("--length", 100, "--valid", 0, "--test", 0, "--out", tmp_path / name, "--json")
        return cli("build", "--fasta", fasta, *flags).json["warnings"]

    contigs = {"c": helpers.random_bases(900) + "N" * 100, "d": "N" * 500}
    fasta = helpers.write_fasta(tmp_path / "g.fa", contigs)
    bed = helpers.write_rows(tmp_path / "rows.bed", [("c", 100, 200), ("c", 300, "x")])
    assert warnings("few", "--contigs", "c") == []
    assert warnings("many") == [
        "Dropped 6 of 15 windows: 6 (unknown bases). dropped.tsv lists each."
    ]
    (only,) = warnings("rows", "--intervals", bed, "--skip-bad-rows")
    assert "skipped 1 bad row" in only


def test_a_few_blank_windows_are_warned_of_though_most_bases_are_known(tmp_path):
    fasta = helpers.write_fasta(tmp_path / "g.fa", {"c": helpers.random_bases(940) + "N" * 60})
    options = {"fasta": fasta, "length": 100, "max_n": 1, **helpers.NO_SPLITS}
    assert helpers.build(out=tmp_path / "out", **options).metadata["warnings"] == [
        "Many bases are unknown (N): 6% of train (and most of 10% of its windows). "
        "Padding past a contig's end counts too; see build's --max-n and --edge."
    ]


def test_predictions_are_tabled_like_tracks(built, tmp_path, cli):
    import tensorflow as tf

    model = tf.Module()
    model.call = tf.function(
        lambda x: {"bases": -x, "size": tf.reduce_sum(x, (1, 2))},
        input_signature=[tf.TensorSpec((None, 100, 4))],
        autograph=False,
    )
    tf.saved_model.save(model, str(tmp_path / "model"), signatures=model.call)
    assert (
        cli("predict", built, "--model", tmp_path / "model", "--out", tmp_path / "out").status == 0
    )
    page = Page(tmp_path / "out/report.html")
    assert [row[1] for row in page.tables["tracks"]][:4] == [
        f"prediction/bases[{n}]" for n in range(4)
    ]
    assert page.tables["tracks"][4] == [
        "0",
        "prediction/size[0]",
        "",
        "85",
        "40",
        "100",
        "0%",
        "\N{EN DASH}",
        "▆··········█",
        "\N{EN DASH}",
        "",
    ]
    assert page.tables["splits"][0] == ["train", "20", "50.0%"]


DRIVER = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const names = () => all(".tracks tbody tr").map(row => row.cells[1].textContent);
const input = document.querySelector("input"), seen = {};
all(".tracks th button")[3].click();
seen.sorted = names();
input.value = "FINE1";
input.dispatchEvent(new Event("input", {bubbles: true}));
seen.filtered = names();
seen.filterShown = input.offsetWidth > 0;
seen.requests = performance.getEntriesByType("resource").length;
seen.overflows = document.documentElement.scrollWidth > innerWidth;
seen.drawn = all("svg").filter(s => s.getBBox().width && s.clientHeight).length;
document.body.innerHTML = "<section id=seen></section>";
document.querySelector("#seen").textContent = JSON.stringify(seen);
</script>"""


def test_in_a_browser_the_page_draws_and_its_tracks_sort_and_filter(built, tmp_path):
    # Ubuntu 24.04 lets Chrome make its sandbox, and not the Chromium of GitHub's runners.
    names = ("google-chrome", "chromium", "chromium-browser")
    if (browser := next(filter(None, map(shutil.which, names)), None)) is None:
        pytest.skip("neither Chrome nor Chromium is on PATH")
    (tmp_path / "page.html").write_bytes((built / "report.html").read_bytes() + DRIVER.encode())
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND"]  # it would look up its maker's hosts
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    assert json.loads(Page(result.stdout).text["seen"]) == {
        "sorted": ["high", *(f"fine{n}" for n in [*range(1, 12), 0]), MARKUP],
        "filtered": ["fine1", "fine10", "fine11"],
        "filterShown": True,
        "requests": 0,
        "overflows": False,
        "drawn": 2 + 2 + 3 * 4,  # contigs, histograms, and four tracks of three examples
    }
