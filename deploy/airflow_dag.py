"""A nightly build for Airflow 3. genobeam lives in an environment of its own.

Variables: `genobeam_command` (the path of `genobeam`), `genobeam_job` (a job file) and
`genobeam_datasets` (the folder of versions). Each task's XCom is the result of `--json`.

A version that has lost data fails the run. If the loss is meant, trigger the DAG with the
parameter `accept_changes` set to true.
"""

import datetime
import json
import subprocess
from typing import Any

from airflow.sdk import Variable, dag, task

try:
    from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
except ImportError:  # Airflow 3.0 and 3.1; later versions deprecate this place
    from airflow.exceptions import AirflowFailException, AirflowSkipException

BAD_INPUT, BUSY = 2, 75
KEEP = 7


def genobeam(*words: str) -> Any:
    """Runs a command, and returns its result."""
    command = [Variable.get("genobeam_command"), *words, "--json"]
    run = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if run.returncode == BUSY:
        raise AirflowSkipException("Another run is building this version.")
    if run.returncode == BAD_INPUT:  # or held back; a retry would mend neither
        raise AirflowFailException(json.loads(run.stdout)["error"])
    run.check_returncode()
    return json.loads(run.stdout)


@dag(schedule="17 2 * * *", catchup=False, max_active_runs=1, params={"accept_changes": False})
def genobeam_nightly() -> None:
    @task(retries=2, retry_delay=datetime.timedelta(minutes=20))  # longer than the lease
    def build(params: Any = None) -> Any:
        out = Variable.get("genobeam_datasets") + "/{date}-{fingerprint}"
        accept = ["--accept-changes"] if params["accept_changes"] is True else []
        return genobeam("build", Variable.get("genobeam_job"), "--out", out, *accept)

    @task(retries=2)
    def prune() -> Any:
        return genobeam("versions", Variable.get("genobeam_datasets"), f"--keep={KEEP}")

    build() >> prune()


genobeam_nightly()
