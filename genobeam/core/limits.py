"""Sizes past which genobeam refuses at once. docs/inputs.md states them."""

WINDOW_LENGTH = 16_777_216
WINDOWS = 20_000_000
RECORD_BYTES = 1 << 30
LINE_BYTES = 1 << 20
