"""Sizes past which genobeam refuses at once. docs/reference/inputs.md states them."""

WINDOW_LENGTH = 16_777_216
WINDOWS = 20_000_000
"""The windows that come from rows, variants or whole records, and the records of a FASTA."""
TILES = 50_000_000
"""Planning them takes about 90 bytes each."""
RECORD_BYTES = 1 << 30
LINE_BYTES = 1 << 20
LINES = 50_000_000
"""The lines of a table or VCF, blank lines and comments included."""
BLANK_BYTES = 64 << 20
"""White space in a row, in any text."""
BASES = 200_000_000_000
UNKNOWN_RUN = 1_000_000_000
"""Unknown bases with no known one between, even across records."""
ONLY_UNKNOWN = 1_000_000
"""Bases in a FASTA that has no known one."""
UNKNOWN_STRETCHES = 50_000_000
COMMENTS = 1_000_000
"""The comment lines of a FASTA or an alignment."""
