"""What Beam's flags say about a cluster, and the flags that genobeam adds to them."""

import importlib.util
import math
import re
import uuid
from argparse import Namespace
from dataclasses import dataclass

from genobeam.errors import InputError, quote, suggest
from genobeam.pipeline.runners.runner import usable_cores
from genobeam.storage import object_store

_RUNNERS = ("dataflow", "flink", "portable", "prism", "spark")
_DEFAULT_WORKERS = 32
_MACHINE = "n2-standard-4"
_DISK_GB = 100


@dataclass(frozen=True)
class Cluster:
    name: str
    """The runner's, in lower case and without `runner`."""
    flags: Namespace
    asked_workers: int | None

    def __post_init__(self) -> None:
        flags = self.flags
        if self.name not in _RUNNERS and "." not in flags.runner:
            names = [f"{name.title()}Runner" for name in ("direct", *_RUNNERS)]
            near = suggest(flags.runner, names) or f" Use one of {', '.join(names)}."
            raise InputError(f"There is no runner {quote(flags.runner)}.{near}")
        if self.name == "portable" and not flags.job_endpoint:
            raise InputError("PortableRunner needs --job_endpoint, the job service's host:port.")
        if self.name == "dataflow":
            self._check_dataflow()

    @property
    def workers_are_here(self) -> bool:
        """They end with this process, and see its disks."""
        kind = self._environment
        return kind == "LOOPBACK" or (kind == "PROCESS" and self._is_embedded)

    @property
    def has_stock_image(self) -> bool:
        """The workers start from Beam's image, which lacks genobeam."""
        flags = self.flags
        own_image = flags.sdk_container_image or flags.environment_config
        own_image = own_image or "docker_container_image" in str(flags.environment_options)
        return self._environment == "DOCKER" and not own_image

    @property
    def is_dry_run(self) -> bool:
        return bool(self.flags.dry_run)

    @property
    def submits(self) -> bool:
        flags = self.flags
        return not (self.is_dry_run or flags.template_location or flags.output_executable_path)

    @property
    def workers(self) -> int:
        """About how many tasks run at once."""
        flags = self.flags
        if self.name == "dataflow" and (machines := flags.num_workers or flags.max_num_workers):
            return int(machines) * self._cores
        if flags.parallelism > 0:
            return int(flags.parallelism)
        return self.asked_workers or (usable_cores() if self.workers_are_here else _DEFAULT_WORKERS)

    def defaults(self, fingerprint: str, tasks: int) -> list[str]:
        """Flags to go before the user's. A runner cannot tell how much work a task number is."""
        flags = self.flags
        added = [f"--job_name=genobeam-{fingerprint[:12]}-{uuid.uuid4().hex[:6]}"]
        added += ["--no_save_main_session"]  # it would ship a calling script's variables
        added += ["--experiments=disable_logging_submission_environment"]  # a slow `pip freeze`
        if self.name == "dataflow":
            machines = math.ceil(min(self.workers, tasks) / self._cores)
            added += [f"--num_workers={machines}", f"--disk_size_gb={_DISK_GB}"]
            if "enable_prime" not in str([flags.dataflow_service_options, flags.experiments]):
                added += [f"--machine_type={_MACHINE}"]
                added += ["--autoscaling_algorithm=NONE"] * (not flags.max_num_workers)
        elif self.name in ("flink", "spark"):
            added += ["--sdk_worker_parallelism=0"]  # a process for each core, not one a machine
            if self.asked_workers and self.name == "flink":
                added += [f"--parallelism={self.asked_workers}"]
        return added

    @property
    def _is_embedded(self) -> bool:
        flags = self.flags
        if flags.job_endpoint or flags.output_executable_path:
            return False
        return (
            self.name == "prism"
            or (self.name == "flink" and flags.flink_master in ("[auto]", "[local]"))
            or (self.name == "spark" and flags.spark_master_url.startswith("local"))
        )

    @property
    def _environment(self) -> str:
        if self.name == "dataflow":
            return "DOCKER"
        return str(self.flags.environment_type or ("LOOPBACK" if self._is_embedded else "DOCKER"))

    @property
    def _cores(self) -> int:
        """Of one Dataflow machine, as its type's name tells."""
        found = re.search(r"-(\d+)", self.flags.machine_type or _MACHINE)
        return max(int(found[1]), 1) if found else 1

    def _check_dataflow(self) -> None:
        object_store.require("gs", "DataflowRunner needs")
        if importlib.util.find_spec("google.cloud.dataflow") is None:
            raise object_store.missing_extra("DataflowRunner needs", "gcp")
        needed = ("project", "region", "temp_location")
        if missing := [f"--{name}" for name in needed if not getattr(self.flags, name)]:
            raise InputError(f"DataflowRunner needs {' and '.join(missing)}.")
        if not self.flags.temp_location.startswith("gs://"):
            raise InputError("Dataflow's --temp_location must be a gs:// folder.")
