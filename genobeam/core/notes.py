"""What a user should hear about, though it does not stop the run."""

from dataclasses import dataclass, field


@dataclass
class Notes:
    notices: list[str] = field(default_factory=list)
    """How an input was understood."""
    warnings: list[str] = field(default_factory=list)
    """What may be a mistake."""

    def tell(self, message: str) -> None:
        if message not in self.notices:
            self.notices.append(message)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def extend(self, other: "Notes") -> None:
        for message in other.notices:
            self.tell(message)
        for message in other.warnings:
            self.warn(message)
