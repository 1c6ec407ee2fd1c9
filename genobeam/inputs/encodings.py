"""Which encoding a text input has."""

import codecs

from charset_normalizer import from_bytes
from charset_normalizer.utils import iana_name

GUESSES = ("cp1252", "latin_1")
"""Nearly any bytes are valid in these, so nothing shows that the file was saved in them."""


def normal_name(encoding: str) -> str:
    """The one spelling of the name that a user gave for an encoding."""
    try:
        name = iana_name(codecs.lookup(encoding).name.removesuffix("-sig"))
    except (LookupError, ValueError):
        raise ValueError("name an encoding, such as cp1250, shift-jis or utf-8") from None
    if name.startswith(("iso2022", "hz", "utf_7")):  # their files cannot be told from ASCII
        raise ValueError(f"{encoding} is not supported; save the file as UTF-8")
    return name


def is_wide(head: bytes) -> bool:
    """Only UTF-16 and UTF-32 put zero bytes in text."""
    return b"\0" in head[:4]


def detect(sample: bytes, given: str | None) -> str | None:
    """The sample's encoding, if it fits one. A byte-order mark or valid UTF-8 settles it."""
    # With chunks of one byte, the library takes the first encoding that fits. Its judgement of
    # how a text looks is needed for byte order only, and would take short UTF-8 for Windows-1252.
    if is_wide(sample):
        sure, others, chunk_size = ["utf_16", "utf_32"], ["utf_16_le", "utf_16_be"], 512
    else:
        sure, others, chunk_size = ["utf_16", "utf_8"], list(GUESSES), 1
    match = from_bytes(
        sample,
        steps=1,
        chunk_size=chunk_size,
        threshold=float("inf"),
        cp_isolation=sure + ([given] if given else others),
        preemptive_behaviour=False,
    ).best()
    return match.encoding if match else None
