import gzip
import re
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import pytest
from helpers import window
from hypothesis import given, settings
from hypothesis import strategies as st

from genobeam.errors import InputError, Notes
from genobeam.inputs import bed, delimited, fasta, gather, genome, text
from genobeam.inputs.bed import read_rows
from genobeam.inputs.bed_layout import ColumnOptions
from genobeam.inputs.contigs import Contigs
from genobeam.inputs.files import identify
from genobeam.inputs.labels import read_labels
from genobeam.inputs.text import LineBlock, TextFile
from genobeam.options import job_file
from genobeam.options.build import BuildConfig
from genobeam.tracks.table_reader import read_targets
from genobeam.windows.placing import from_rows

CONTIGS = Contigs(("chr1", "2"), np.array([1000, 1000]))
BLOCKS = st.sampled_from([1, 2, 3, 5, 8, 13, 40, 4096])
ODD = ["\t", "\n", "\r", " ", ",", ";", '"', "#", ">", "-", ".", "\0", "é", "²", "\ufeff", "\x85"]
ODD += ["1e999", "9" * 30, "NA", "inf", "0", "[", "{", ":", "&a ", "*a", "!!x ", "\\", "~x"]
BED = "chrom\tstart\tend\tname\tscore\tstrand\nchr1\t1\t20\ttrain\t0.5\t+\n2\t5\t9\ttest\t1\t-\n"
PEAKS = "chr1 1 20 a 5 . 1.5 2 3 4\n2 5 9 b 5 . 1.5 2 3 -1\n"
TARGETS = "\tfile\tsum_stat\tclip\tscale\tstrand_pair\n0\ta\tsum\t3\t1\t1\n1\tb\tmean\t\t.5\t0\n"
JOB = 'fasta: "g.fa"\nseed: 64\nvalid: [a, b]\ntest: 0.2\npreset: borzoi\noverwrite: true\n'


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "input"


@st.composite
def damaged(draw, *samples):
    """Any bytes, but mostly a sample with a few changes, which gets further into a parser."""
    content = draw(st.sampled_from(samples)).encode()
    pieces = st.sampled_from(ODD).map(str.encode) | st.binary(max_size=3)
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(content)))
        content = content[:at] + draw(pieces) + content[at + draw(st.integers(0, 6)) :]
    packed = gzip.compress(content, mtime=0)
    others = [packed[: len(content)], packed[:12] + content, b"\xff\xfe" + content]
    return draw(st.sampled_from([content] * 12 + others + [draw(st.binary())]))


def accepted_share(check, *strategies):
    """Runs a check on drawn inputs, and returns the share of them that were not refused."""
    outcomes = []

    @settings(derandomize=True)
    @given(st.tuples(*strategies))
    def run(arguments):
        try:
            check(*arguments)
        except InputError:
            outcomes.append(False)
        else:
            outcomes.append(True)

    run()
    return sum(outcomes) / len(outcomes)


def test_any_bytes_give_a_genome_or_an_input_error(path):
    def check(content):
        path.write_bytes(content)
        reader = genome.GenomeReader(identify(str(path)))
        contigs = reader.genome.contigs
        for name, length in zip(contigs.names, contigs.lengths.tolist(), strict=True):
            assert re.fullmatch(rb"[A-Za-z.-]{%d}" % length, reader.fetch(name, 0, length))

    assert 0 < accepted_share(check, damaged(">a x\nACGT\nNNac\nG\n>b\nTTRT\n")) < 1


def test_bases_gathered_from_any_bytes_are_those_at_their_place_or_refused(path):
    """A FASTA may have changed since it was indexed. This index says lines of 4 from byte 3."""

    def check(content):
        path.write_bytes(content)
        stretches = np.array([[0, 3, 4, 1, 6, 0], [0, 3, 4, 5, 10, 5]])
        letters = np.zeros(10, np.uint8)
        is_refused = gather.gather(gather.as_c_strings([str(path)]), stretches, letters) == 0
        assert is_refused == (len(content) < 15 or content[7:13:5] != b"\n\n")
        if is_refused:
            raise InputError("It does not match its index.")
        bases = content[3:7] + content[8:12] + content[13:15]
        assert letters.tobytes() == bases[1:6] + bases[5:10]

    assert 0 < accepted_share(check, damaged(">a\nACGT\nNNac\nGT\n")) < 1


TABLES = damaged(BED, BED.replace("\t", ","), PEAKS)


def test_any_bytes_give_spans_or_an_input_error(path):
    def check(content, skip_bad):
        path.write_bytes(content)
        assert (bed.read_spans(str(path), CONTIGS, Notes(), skip_bad).starts >= 0).all()

    assert 0.1 < accepted_share(check, TABLES, st.booleans()) < 1


def test_any_bytes_give_rows_or_an_input_error(path):
    def check(content, labels, flag):
        path.write_bytes(content)
        options = ColumnOptions(label_column=labels, stranded=not flag, skip_bad_rows=flag)
        rows = read_rows(TextFile(str(path)), CONTIGS, Notes(), options)
        found = read_labels(rows, Notes())
        assert found is None or np.isfinite(found.values).all()
        assert len(from_rows(rows, CONTIGS, 8)) == len(rows.line) > 0

    assert 0.1 < accepted_share(check, TABLES, st.sampled_from([(), ["5"]]), st.booleans()) < 1


def test_any_bytes_give_tracks_that_survive_writing_or_an_input_error(path):
    def check(content, transform):
        path.write_bytes(content)
        table = read_targets(str(path), Notes(), transform)
        path.write_bytes(table.text())
        expected = table.tracks
        if not table.has_column("description"):
            expected = tuple(t.model_copy(update={"description": t.identifier}) for t in expected)
        try:
            assert read_targets(str(path), Notes(), transform).tracks == expected
        except InputError as error:
            pytest.fail(f"What genobeam wrote was refused: {error}")

    for name in "ab":
        path.with_name(name).touch()
    tables = damaged(TARGETS, TARGETS.replace("\t", ","))
    assert 0 < accepted_share(check, tables, st.sampled_from([None, None, "baskerville"])) < 1


def test_any_bytes_give_a_job_or_an_input_error(path):
    def check(content):
        path.write_bytes(content)
        BuildConfig(**job_file.read(str(path), BuildConfig))

    assert 0 < accepted_share(check, damaged(JOB)) < 1


WORDS = st.lists(st.sampled_from(ODD), max_size=3).map("".join) | st.text(max_size=8)
VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.binary() | WORDS


def test_any_value_of_any_option_gives_a_config_or_an_input_error():
    names, accepted = [*BuildConfig.model_fields, "self"], set()

    @settings(derandomize=True)
    @given(VALUES | st.lists(VALUES, max_size=2))
    def run(value):
        for name in names:
            with suppress(InputError):
                BuildConfig(**{"fasta": "g.fa", name: value}).resolved()
                accepted.add(name)

    run()
    assert "self" not in accepted and len(accepted) > len(names) / 2


@st.composite
def laid_out(draw):
    """Contigs, and a FASTA of them that is regular but for a few flaws."""
    stretches = st.lists(st.text("ACGTacgt", max_size=20) | st.text("NnRy", max_size=9), max_size=4)
    contigs = {f"c{n}": "".join(draw(stretches)) for n in range(draw(st.integers(1, 3)))}
    contigs["c0"] += "A"
    content = ""
    for name, bases in contigs.items():
        width = draw(st.integers(1, 12))
        rows = [bases[at : at + width] + "\n" for at in range(0, len(bases), width)]
        for _ in range(draw(st.sampled_from([0, 0, 0, 1, 2])) if rows else 0):
            at, cut = draw(st.integers(0, len(rows) - 1)), draw(st.integers(0, width))
            flaw = draw(st.sampled_from(["\n", "\n\n", " ", "\n;note\n", "\r\n", "join"]))
            if ";" not in rows[at]:
                row = rows[at]
                rows[at] = row.rstrip() if flaw == "join" else row[:cut] + flaw + row[cut:]
        content += f">{name}{draw(st.sampled_from(['', ' a>b']))}\n{''.join(rows).rstrip()}"
        content += "\n" * draw(st.integers(1, 3))
    return contigs, content[: draw(st.sampled_from([None, -1]))]


@given(laid_out(), BLOCKS, st.integers(-3, 30), st.integers(0, 30))
def test_any_layout_gives_the_right_bases_and_unknown_spans(path, fasta, block, start, length):
    contigs, content = fasta
    path.write_bytes(f";{block}\n{content}".encode())  # so that the cache cannot stand in
    with patch.object(genome, "_BLOCK_BYTES", block):
        reader = genome.GenomeReader(identify(str(path)))
    found = reader.genome
    assert found.contigs.names == tuple(contigs)
    assert found.contigs.lengths.tolist() == list(map(len, contigs.values()))
    assert found.ambiguous == len(re.findall("[Ry]", "".join(contigs.values())))
    for offset, (name, bases) in zip(found.contigs.offsets.tolist(), contigs.items(), strict=True):
        assert reader.fetch(name, 0, len(bases)).decode() == bases
        end = start + length
        assert reader.fetch(name, start, end).decode() == window(bases, start, end)
        edges = np.array([[start, end], [0, len(bases)], [1, 3]])
        expected = [window(bases, *pair).encode() for pair in edges.tolist()]
        assert list(reader.fetch_all(np.array([name] * 3), *edges.T)) == expected
        gaps = [gap.span() for gap in re.finditer("[NnRy]+", bases)]
        assert found.unknown.within(offset, offset + len(bases)) == gaps


@given(st.text("ACGTN", min_size=1, max_size=60), st.integers(1, 20), BLOCKS)
def test_a_regular_layout_never_needs_a_copy(path, bases, width, block):
    body = "\n".join(bases[at : at + width] for at in range(0, len(bases), width))
    path.write_text(f">a\n{body}\n\n>b\n{body}")
    with patch.object(text, "BLOCK", block):
        assert fasta.scan_fasta(TextFile(str(path))).layout[:, 0].tolist() == [len(bases)] * 2


@st.composite
def nearly_regular(draw):
    """A delimiter, and two lines of which one may have odd cells."""
    delimiter = draw(st.sampled_from("\t, "))
    usual = st.sampled_from(["a", '"a"', " 1", "a b", '""'])
    odd = st.text('a1 "#,\t\xa0', max_size=4) | st.sampled_from(["track", "browser", "sep="])
    row = draw(st.lists(usual, min_size=3, max_size=3))
    rows = [row, [draw(st.just(cell) | odd) for cell in row]]
    return delimiter, [delimiter.join(row) for row in draw(st.permutations(rows))]


def test_lines_split_in_bulk_give_the_cells_that_each_gives_alone():
    regular = []

    @settings(derandomize=True, max_examples=500)
    @given(nearly_regular())
    def run(drawn):
        delimiter, lines = drawn
        block = LineBlock(1, len(lines), "\n".join([*lines, ""]).encode())
        if columns := delimited.regular_columns(block, delimiter):
            regular.append(lines)
            rows = [delimited.split(line, delimiter) for line in lines]
            assert list(map(list, zip(*columns, strict=True))) == rows
            assert not any(map(delimited.is_comment, lines))

    run()
    assert len(regular) > 20


GOOD = ["chr1", "10", "20", "a"]
SPOILT = st.tuples(
    st.integers(0, 3), st.sampled_from(["", "NA", "x", "#REF!", "-5", "2.5", "9999"])
)


@given(
    st.lists(st.lists(SPOILT, max_size=1) | st.sampled_from(["", "# note"]), max_size=8),
    st.sampled_from(["", "My peaks\n", "track name=x\n", "chrom\tstart\tend\tname\n"]),
    st.sampled_from("\t,; "),
    st.sampled_from([0, 250]),
    st.sampled_from([7, 64, 4096]),
)
def test_no_row_vanishes(path, changes, top, delimiter, more, block):
    lines, expected = top.replace("\t", delimiter).splitlines(), []
    for change in [*changes, *[[]] * (more + 1), *changes]:
        if isinstance(change, str):
            lines.append(change)
        else:
            lines.append(delimiter.join(dict(change).get(n, cell) for n, cell in enumerate(GOOD)))
            expected.append(len(lines))
    path.write_text("\n".join(lines))
    with patch.object(text, "BLOCK", block):
        rows = read_rows(TextFile(str(path)), CONTIGS, Notes(), ColumnOptions(skip_bad_rows=True))
    assert sorted(rows.line.tolist() + [row.line for row in rows.bad]) == expected
