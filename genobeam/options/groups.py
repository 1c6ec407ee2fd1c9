"""The headings that options are listed under, in their order."""

START, WINDOWS, ROWS, SPLITS = "Common options", "Windows", "Intervals and variants", "Splits"
TRACKS, STORAGE, RUNNING = "Tracks", "Storage", "Running"
MODEL, SCORING, LABELS = "Model", "Variant scores", "Labels"
GROUPS = (START, MODEL, SCORING, WINDOWS, ROWS, LABELS, SPLITS, TRACKS, STORAGE, RUNNING)
PYTHON_ONLY = "Python only"
"""An option that has no flag."""
