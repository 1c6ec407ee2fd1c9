"""What a user should hear about, though it does not stop the run."""

import logging
from dataclasses import dataclass, field

_log = logging.getLogger("genobeam")


@dataclass
class Notes:
    notices: list[str] = field(default_factory=list)
    """How an input was understood."""
    warnings: list[str] = field(default_factory=list)
    """What may be a mistake."""
    readings: dict[str, dict[str, str]] = field(default_factory=dict)
    """For the manifest and the plan: by a file's path, what was decided about each subject."""
    shown: set[str] = field(default_factory=set, compare=False, repr=False)

    def tell(self, message: str) -> None:
        if message not in self.notices:
            self.notices.append(message)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def record(self, path: str, **decided: str) -> None:
        """Keeps how a file was read, as in `record(path, encoding="cp1250")`."""
        self.readings.setdefault(path, {}).update(decided)

    def extend(self, other: "Notes") -> None:
        for path, decided in other.readings.items():
            self.record(path, **decided)
        for message in other.notices:
            self.tell(message)
        for message in other.warnings:
            self.warn(message)

    def take_new(self) -> list[str]:
        """Returns a line for each notice and warning that has not been shown yet."""
        lines = [f"Note: {text}" for text in self.notices if text not in self.shown]
        lines += [f"Warning: {text}" for text in self.warnings if text not in self.shown]
        self.shown.update(self.notices, self.warnings)
        return lines

    def log(self) -> None:
        """Shows what is new to a Python caller, at the lowest level that is seen by default."""
        for line in self.take_new():
            _log.warning("%s", line)
