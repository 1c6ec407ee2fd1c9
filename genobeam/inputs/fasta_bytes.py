"""The loop over a FASTA's bytes. `fasta.Scan` feeds it blocks, and words what it finds."""

import numpy as np

from genobeam.arrays import Array, Ints
from genobeam.kernels import kernel

STATE = np.dtype(
    [
        (name, np.int64)
        for name in (
            "passed",  # the bytes of the file before this block
            "copied",  # those of the copy
            "line",
            "axis",  # the place of the next base on the contigs' axis
            "records",
            "comments",
            "ambiguous",
            "uracils",
            "unknown_run",  # the unknown bases since the last known one
            "in_gap",
            "mode",
            "is_mid_line",
            "header_bytes",
            "origin",  # the place of the record's first base
            "width",  # of its first line, or 0 until that ends
            "due",  # the byte of the file at which the next line must end
            "has_ended",  # no further base would lie where the width puts it
        )
    ]
)
"""What the loop carries from one block to the next."""
IS_IRREGULAR, IS_ILLEGAL, IS_TOO_LONG = 1, 2, 3
"""Why it stopped before the end of a block."""
SPACE = b" \t\n\x0b\x0c\x1a"

_BASES, _BEFORE_NAME, _NAME, _AFTER_NAME, _COMMENT = range(5)
_OTHER, _KNOWN, _N, _AMBIGUOUS, _BLANK = range(5)
_KINDS = np.full(256, _OTHER, np.uint8)
_KINDS[list(b"ACGTacgt")], _KINDS[list(b"Nn")], _KINDS[list(SPACE)] = _KNOWN, _N, _BLANK
_KINDS[list(b"RYKMSWBDHVUXrykmswbdhvux-.")] = _AMBIGUOUS
_TAB, _NEWLINE, _RETURN, _GAP, _SEMICOLON, _GREATER = b"\t\n\r ;>"
_A, _C, _G, _T, _U, _LETTER_N = b"ACGTUN"
_UPPER = 0xDF
_CHUNK = 128


@kernel
def scan_block(
    block: Array,
    state: Array,
    copies: bool,
    longest_header: int,
    copy: Array,
    names: Array,
    headers: Ints,
    edges: Ints,
) -> tuple[int, int, int, int, int, int]:
    """Takes the next bytes of a FASTA. Each output has room for `len(block) + 1` items or rows.

    Args:
        block: The bytes.
        state: One `STATE`.
        copies: Whether to fill `copy`. If not, the file's own lines must be regular.
        longest_header: In bytes.
        copy: Receives the clean form, with one line a record. It needs twice the room.
        names: Receives the first word of each header, and a newline when the header ends.
        headers: Receives then its line, the byte and the place of its first base, and the width
            of the record before it.
        edges: Receives the start, end, start, end... of the unknown stretches.

    Returns:
        Why it stopped, or 0; the bytes that it took; and how much of each output it filled.
    """
    s, size = state[0], len(block)
    stop = at = slow_until = written = named = found = edged = 0
    while at < size:
        if s.mode == _BASES and s.records and slow_until <= at <= size - _CHUNK:
            # Most chunks are all known bases or all N, and the compiler tests those at once.
            slow_until, known, gaps, breaks = at + _CHUNK, np.uint8(0), np.uint8(0), np.uint8(0)
            for place in range(np.uint64(_CHUNK)):
                byte = block[np.uint64(at) + place]
                upper = np.uint8(byte & _UPPER)
                is_known = (upper == _A) | (upper == _C) | (upper == _G) | (upper == _T)
                known, gaps = np.uint8(known + is_known), np.uint8(gaps + (upper == _LETTER_N))
                breaks = np.uint8(breaks + (byte == _NEWLINE))
            bases, due, in_place = _CHUNK - np.int64(breaks), s.due - s.passed, 0
            while not copies and s.width and due < at + _CHUNK and block[due] == _NEWLINE:
                due, in_place = due + s.width + 1, in_place + 1
            is_regular = in_place == breaks and (not s.width or due >= at + _CHUNK)
            if (gaps if s.in_gap else known) == bases and (
                copies or (is_regular and not s.has_ended)
            ):
                for place in range(np.uint64(_CHUNK if copies else 0)):
                    byte = copy[np.uint64(written)] = block[np.uint64(at) + place]
                    written += byte != _NEWLINE
                at += _CHUNK
                s.due, s.axis, s.line = due + s.passed, s.axis + bases, s.line + breaks
                s.unknown_run = 0 if known else s.unknown_run + bases
                s.is_mid_line = block[at - 1] != _NEWLINE
                continue
        byte = block[at]
        kind = _KINDS[byte]
        if s.mode != _BASES:
            s.header_bytes += byte != _NEWLINE
            if s.header_bytes > longest_header:
                stop = IS_TOO_LONG
                break
            if byte == _NEWLINE and s.mode != _COMMENT:
                names[named], copy[written] = byte, byte
                named, written = named + 1, written + copies
                s.axis, s.records = s.axis + 1, s.records + 1
                headers[found, 0], headers[found, 2], headers[found, 3] = s.line, s.axis, s.width
                headers[found, 1] = s.copied + written if copies else s.passed + at + 1
                found += 1
                s.origin, s.width, s.has_ended = s.axis, 0, 0
            if byte == _NEWLINE:
                s.mode, s.line = _BASES, s.line + 1
            elif byte == _GAP or _TAB <= byte <= _RETURN:
                s.mode = _AFTER_NAME if s.mode == _NAME else s.mode
            elif s.mode <= _NAME:
                names[named], copy[written], s.mode = byte, byte, _NAME
                named, written = named + 1, written + copies
        elif byte == _NEWLINE:
            s.line, s.is_mid_line = s.line + 1, 0
            if not (s.width or s.has_ended or copies) and s.axis > s.origin:
                s.width, s.due = s.axis - s.origin, s.passed + at
            if s.width and s.passed + at == s.due:
                s.due += s.width + 1
            else:
                s.has_ended = 1
        elif kind == _BLANK:
            if s.records and not copies:
                stop = IS_IRREGULAR
                break
            s.is_mid_line |= byte != _GAP and byte != _TAB
        elif byte == _SEMICOLON and not s.is_mid_line:
            s.mode, s.header_bytes, s.comments, s.has_ended = _COMMENT, 1, s.comments + 1, 1
        elif byte == _GREATER and not s.is_mid_line:
            s.mode, s.header_bytes, edges[edged] = _BEFORE_NAME, 1, s.axis
            edged, s.in_gap = edged + s.in_gap, 0
            if copies:
                copy[written] = _NEWLINE
                written += s.records > 0
                copy[written] = byte
                written += 1
        elif kind == _OTHER or not s.records:
            stop = IS_ILLEGAL
            break
        elif not copies and (s.has_ended or (s.width and s.passed + at == s.due)):
            stop = IS_IRREGULAR
            break
        else:
            if (kind != _KNOWN) != s.in_gap:
                edges[edged], s.in_gap = s.axis, 1 - s.in_gap
                edged += 1
            if kind == _AMBIGUOUS:
                s.ambiguous, s.uracils = s.ambiguous + 1, s.uracils + (byte & _UPPER == _U)
            s.unknown_run = s.unknown_run + 1 if s.in_gap else 0
            copy[written], s.axis, s.is_mid_line = byte, s.axis + 1, 1
            written += copies
        at += 1
    s.passed, s.copied = s.passed + at, s.copied + written
    return stop, at, written, named, found, edged
