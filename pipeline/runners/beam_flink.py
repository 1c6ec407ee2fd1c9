"""Asks Flink's REST API for what Beam's job server cannot tell or do."""

import http.client
import json
import urllib.request
from contextlib import suppress
from typing import Any

_FLINK_SECONDS = 10


class FlinkJob:
    """Finds, cancels and explains one job on a Flink cluster.

    It is made before the job is submitted. Each method raises OSError if Flink does not answer.
    """

    def __init__(self, master: str, name: str) -> None:
        master = master.strip().rstrip("/")
        self._url = master if master.startswith(("http://", "https://")) else f"http://{master}"
        if ":" not in self._url.partition("://")[2]:
            self._url += ":8081"
        self._name = name
        self._earlier: set[str] | None = None
        with suppress(OSError):
            self._earlier = self._namesakes()

    def version(self) -> str:
        """Returns the cluster's minor version, such as 1.20."""
        return ".".join(self._ask("GET", "overview")["flink-version"].split(".")[:2])

    def slots(self) -> int:
        """Returns the free slots, or all if none is free. A growing cluster may have none yet."""
        overview = self._ask("GET", "overview")
        return int(overview["slots-available"] or overview["slots-total"])

    def find(self) -> str | None:
        """Returns the job's id once Flink has it, and never that of an older namesake."""
        if self._earlier is None:
            raise OSError(f"{self._url} did not answer")
        new = self._namesakes() - self._earlier
        if len(new) > 1:
            raise OSError(f"Flink has several new jobs named {self._name}")
        return new.pop() if new else None

    def cancel(self) -> None:
        if found := self.find():
            self._ask("PATCH", f"jobs/{found}?mode=cancel")

    def last_failure(self) -> str:
        """Returns the stack trace of the job's last failure, or nothing if it has had none."""
        if not (found := self.find()):
            return ""
        history = self._ask("GET", f"jobs/{found}/exceptions")["exceptionHistory"]["entries"]
        return (
            str(max(history, key=lambda each: each["timestamp"])["stacktrace"]) if history else ""
        )

    def _namesakes(self) -> set[str]:
        jobs = self._ask("GET", "jobs/overview")["jobs"]
        return {job["jid"] for job in jobs if job["name"] == self._name}

    def _ask(self, method: str, path: str) -> Any:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # as Flink's client
        request = urllib.request.Request(f"{self._url}/v1/{path}", method=method)
        try:
            with direct.open(request, timeout=_FLINK_SECONDS) as reply:
                return json.load(reply)
        except (ValueError, http.client.HTTPException) as error:
            raise OSError(f"{self._url} does not answer as Flink does") from error
