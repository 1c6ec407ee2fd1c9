"""Writes the lines of tables that people open in spreadsheets."""

import re

_NUMBER = re.compile(r"[-+]([\d.]+([eE][-+]?\d+)?)?")


def cell(value: object) -> str:
    """Returns a value as text that neither breaks a table nor runs as a formula."""
    text = str(value)
    text = text if text.isprintable() else text.encode("unicode_escape").decode()
    return "'" + text if is_formula(text) or text.startswith('"') else text


def is_formula(text: str) -> bool:
    """Whether a spreadsheet would run this text."""
    return text.startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)


def line(*values: object) -> bytes:
    """Returns a line of a table, with tabs between its cells."""
    return ("\t".join(map(cell, values)) + "\n").encode()
