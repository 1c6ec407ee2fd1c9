"""The kinds of option, those that commands share, and job files."""
