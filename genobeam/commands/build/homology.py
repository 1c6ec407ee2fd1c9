"""Applies --homology to a build's windows."""

from functools import partial

from genobeam.commands.build.config import BuildConfig
from genobeam.commands.planner import SideFiles
from genobeam.core.arrays import Ints
from genobeam.core.notes import Notes
from genobeam.dataset.manifest import Manifest
from genobeam.errors import InputError
from genobeam.inputs.genome import Genome
from genobeam.windows.homology import audit
from genobeam.windows.homology.search import Thresholds
from genobeam.windows.windows import Windows


class HomologyPlanner:
    """Searches the genome at most once, for the first windows that it is asked about."""

    def __init__(self, config: BuildConfig, genome: Genome, notes: Notes) -> None:
        self._config, self._genome, self._notes = config, genome, notes
        self._searched: audit.Audit | None = None

    def links(self, windows: Windows) -> tuple[Ints, Ints] | None:
        """The pairs of windows that the splits should keep together."""
        return self._audit(windows).links(windows) if self._config.homology == "group" else None

    def thinned(self, windows: Windows) -> Windows:
        """Under `group` too, where a copy may lie in more overlapping windows than were linked."""
        if self._config.homology not in ("group", "drop") or len(windows.split_names) < 2:
            return windows
        return self._audit(windows).without_training_side(windows)

    def report(
        self, windows: Windows, can_group: bool
    ) -> tuple[audit.NearCopies | None, SideFiles]:
        """Warns or stops. Returns what the manifest says of these windows, and their table."""
        policy = self._config.homology
        if policy == "off" or len(windows.split_names) < 2:
            return None, {}
        pairs = self._audit(windows).crossing(windows)
        found = self._audit(windows).summary(windows, pairs)
        finding = f"Near-copies: {found.finding} ({found.meaning})."
        remedy = "--homology drop removes the training windows."
        if can_group:
            remedy = "--homology group keeps them in one split."
        if found.pairs and policy == "error":
            raise InputError(f"{finding} {remedy} --homology warn keeps them, and lists them.")
        if found.pairs:
            self._notes.warn(f"{found.warning} {remedy}")
        return found, {audit.TABLE: partial(audit.table, windows, pairs)}

    def _audit(self, windows: Windows) -> audit.Audit:
        if self._searched is None:
            config = self._config
            thresholds = Thresholds(config.homology_length, config.homology_identity)
            self._searched = audit.Audit(self._genome, windows, thresholds, config.homology)
        return self._searched


def tell_of_other_search(config: BuildConfig, finished: Manifest, notes: Notes) -> None:
    """Under `warn` the thresholds change no record, so a finished dataset is up to date."""
    searched, length = finished.homology, config.homology_length
    if searched and searched.identity == config.homology_identity:
        is_other = length not in (None, searched.length)
    else:
        is_other = bool(searched or length or config.is_set("homology_identity"))
    if is_other and config.homology == "warn":
        notes.tell(
            "The dataset is finished, so it was not searched for near-copies at these thresholds. "
            "To search it, write plan in place of build."
        )
