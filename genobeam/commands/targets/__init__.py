"""`targets`: a table of tracks, with numbers proposed from their assays and values."""
