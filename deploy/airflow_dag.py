"""A nightly build for Airflow 3. genobeam lives in an environment of its own.

Variables: `genobeam_command` (the path of `genobeam`), `genobeam_job` (a job file) and
`genobeam_datasets` (the folder of versions). The task's XCom is the result of `--json`.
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


@dag(schedule="17 2 * * *", catchup=False, max_active_runs=1)
def genobeam_nightly() -> None:
    @task(retries=2, retry_delay=datetime.timedelta(minutes=20))  # longer than the lease
    def build() -> Any:
        out = Variable.get("genobeam_datasets") + "/{date}-{fingerprint}"
        command = [Variable.get("genobeam_command"), "build", Variable.get("genobeam_job")]
        run = subprocess.run([*command, "--out", out, "--json"], stdout=subprocess.PIPE, text=True)
        if run.returncode == BUSY:
            raise AirflowSkipException("Another run is building this version.")
        if run.returncode == BAD_INPUT:  # a retry would not mend it
            raise AirflowFailException(json.loads(run.stdout)["error"])
        run.check_returncode()
        return json.loads(run.stdout)

    build()


genobeam_nightly()
