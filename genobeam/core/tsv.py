"""Lines of the tables that people open in spreadsheets."""

import re

_NUMBER = re.compile(r"[-+]([\d.]+([eE][-+]?\d+)?)?")


def cell(value: object) -> str:
    """Text that neither breaks a table nor runs as a formula."""
    text = str(value)
    text = text if text.isprintable() else text.encode("unicode_escape").decode()
    is_formula = text.startswith(("=", "+", "-", "@", '"')) and not _NUMBER.fullmatch(text)
    return "'" + text if is_formula else text


def line(*values: object) -> bytes:
    return ("\t".join(map(cell, values)) + "\n").encode()
