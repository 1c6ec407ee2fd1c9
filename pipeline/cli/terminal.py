"""What the user sees: results on standard output, and all else on standard error."""

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from genobeam.jobs.plan import Plan
from genobeam.pipeline.api import Watcher

_TITLES = {"bin": "Binning tracks", "write": "Writing", "validate": "Validating", "read": "Reading"}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LINE_SECONDS = 10


class Terminal(Watcher):
    """Shows a command's notes, progress and result."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json
        self.resumable = False
        self._stream = sys.stderr
        self._totals: dict[str, int] = {}
        self._done: dict[str, int] = {}
        self._line_at = 0.0
        self._bars: Any = None
        self._bar_ids: dict[str, Any] = {}

    @contextmanager
    def libraries_silenced(self) -> Iterator[None]:
        """Discards all that others write to standard error, native code included."""
        original, kept = self._stream, os.dup(2)
        with (
            open(kept, "w", errors="backslashreplace") as self._stream,
            open(os.devnull, "w") as null,
        ):
            os.dup2(null.fileno(), 2)
            try:
                yield
            finally:
                self.stop_progress()
                sys.stderr.flush()
                os.dup2(kept, 2)
                self._stream = original

    def say(self, text: str) -> None:
        """Prints a line on standard error, above any progress bars."""
        if self._bars is not None:
            self._bars.console.print(_inert(text), markup=False, highlight=False, emoji=False)
        else:
            print(_inert(text), file=self._stream, flush=True)

    def say_notes(self) -> None:
        """Prints each notice and warning that has not been shown yet."""
        for line in self.notes.take_new():
            self.say(line)

    def result(self, content: dict[str, Any], text: str) -> None:
        """Prints the result on standard output: `content` with --json, and otherwise `text`."""
        self.stop_progress()
        self.say_notes()
        print(json.dumps(content, indent=1) if self.as_json else _inert(text), flush=True)

    def planned(self, plan: Plan) -> None:
        self.resumable = True
        self.say_notes()
        records = sum(plan.manifest.splits.values())
        if tasks := plan.source.tasks():
            self.expect("bin", sum(task.size for task in tasks))
        self.expect("write", records)
        self.expect("validate", records)

    def expect(self, stage: str, total: int) -> None:
        """Announces how much work a stage has, so that its progress is shown."""
        self._totals[stage] = total
        if self._stream.isatty() and os.environ.get("TERM") != "dumb":
            self._bars = self._bars or self._start_bars()
            self._bar_ids[stage] = self._bars.add_task(_TITLES[stage], total=total, start=False)

    def advance(self, stage: str, done: int) -> None:
        if stage not in self._totals:
            return
        total, before = self._totals[stage], self._done.get(stage)
        self._done[stage] = now = min((before or 0) + done, total)
        is_due = before is None or time.monotonic() - self._line_at > _LINE_SECONDS
        if self._bars is not None:
            self._bars.start_task(self._bar_ids[stage])
            self._bars.update(self._bar_ids[stage], completed=now)
        elif now != before and (now == total or is_due):
            self._line_at = time.monotonic()
            self.say(f"{_TITLES[stage]}: {now / total:.0%} ({now:,} of {total:,})")

    def tell(self, news: str) -> None:
        self.say(news)

    def stop_progress(self) -> None:
        """Ends the progress bars, and gives the cursor back."""
        if self._bars is not None:
            self._bars.stop()
        self._bars, self._totals, self._done = None, {}, {}

    def _start_bars(self) -> Any:
        from rich import progress
        from rich.console import Console

        bars = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(file=self._stream),
            refresh_per_second=5,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        bars.start()
        return bars


def _inert(text: str) -> str:
    """Escapes control characters, so that text from users' files cannot steer the terminal."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
