"""Takes each allele's labels from the INFO column of a VCF."""

import re
from collections.abc import Sequence

from genobeam.errors import InputError, quote, some, suggest
from genobeam.inputs.numbers import looks_numeric

_INFO = 7
_FIELD = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*"|[^,>]*)')


class InfoLabels:
    """Reads the INFO keys that --label-column names. It must see every line of the file."""

    def __init__(self, path: str, keys: Sequence[str]) -> None:
        self._path, self.keys = path, keys
        self._patterns = [re.compile(f";{re.escape(key)}(?:=([^;]*))?;") for key in keys]
        self._declared: dict[str, dict[str, str]] = {}
        self._unseen = set(keys)
        self._first_info = ""

    def take_header(self, line: str) -> None:
        """Notes what a line of the header declares of a key."""
        if line.startswith("##INFO=<"):
            fields = dict(_FIELD.findall(line, len("##INFO=<")))
            self._declared[fields.get("ID", "")] = fields

    def of(self, line: str, number: int, alts: int) -> list[list[str]]:
        """Returns a cell for each key and each ALT allele of a line. A missing one is empty."""
        cells = line.split("\t" if "\t" in line else None, _INFO + 1)
        info = cells[_INFO].strip(' "') if len(cells) > _INFO else ""
        self._first_info = self._first_info or info.strip(".")
        info, labels = f";{info};", []
        for key, pattern in zip(self.keys, self._patterns, strict=True):
            if (found := pattern.search(info)) is None:
                is_flag = self._declared.get(key, {}).get("Type") == "Flag"
                labels.append(["0" if is_flag else ""] * alts)
                continue
            self._unseen.discard(key)
            if (value := found[1]) is None:
                labels.append(["1"] * alts)
            elif alts == 1 and "," not in value:
                labels.append([value])
            else:
                labels.append(self._by_allele(key, value, number, alts))
        return labels

    def check_all_were_seen(self) -> None:
        """Refuses a key that no line has."""
        for key in filter(self._unseen.__contains__, self.keys):
            first = [item.partition("=")[0] for item in self._first_info.split(";") if item]
            known = [name for name in dict.fromkeys([*first, *self._declared]) if name != key]
            listed = f"It has {some(known, 12)}." if known else "For labels, give --label-table."
            raise InputError(
                f"--label-column {key}: no line of {self._path} has that key in its INFO."
                f"{suggest(key.upper(), known)} {listed}"
            )

    def _by_allele(self, key: str, value: str, number: int, alts: int) -> list[str]:
        count, items = self._declared.get(key, {}).get("Number"), value.split(",")
        if count in ("A", "R") and len(items) == alts + (count == "R"):
            return items[-alts:]
        is_text = not any(map(looks_numeric, items))
        if value == "." or (count not in ("A", "R") and (len(items) == 1 or is_text)):
            return [value] * alts
        raise InputError(
            f"{self._path}, line {number}: {key} is {quote(value)}, which is not one label for "
            f"each ALT allele. If the key has one for each, declare it with Number=A in the header."
        )
