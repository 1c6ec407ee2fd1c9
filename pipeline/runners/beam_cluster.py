"""What Beam's flags say about a cluster, and the flags that genobeam adds to them."""

import math
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator

from genobeam import imports
from genobeam.cores import usable_cores
from genobeam.errors import InputError, counted, quote, suggest
from genobeam.pipeline.runners import CLUSTER_WORKERS
from genobeam.pipeline.runners.beam_options import RUNNERS, is_known

_MACHINE = "n2-standard-4"
_DISK_GB = 100
_FLINK_RETRIES = 3
_THIS_MACHINE = re.compile(r"(https?://)?(localhost|127\.0\.0\.1|\[::1\])(:\d+)?/?")
_STOCK_IMAGE = re.compile(r"apache/beam_python[\d.]+_sdk\b")
_CPU_MACHINE = re.compile(
    r"(?![ag]\d)(?:\w+-)?(?:standard|highcpu|[a-z]+mem|custom)-([1-9]\d*)(-.+)?"
)
"""A machine type that gives its cores, as n2-highmem-8 does. The A and G families have GPUs."""


class Cluster:
    """One of Beam's runners, as its flags describe it.

    Attributes:
        submits: Whether the job is run, and not only checked or saved for later.
        workers_are_here: Whether the workers end with this process, and see its disks.
        has_stock_image: Whether the workers start from Beam's image, which lacks genobeam.
        starts_java: Whether Beam starts a job server in Java on this machine.
        flink_master: The address of the Flink cluster that the job goes to, if it goes to one.
        workers: About how many tasks run at once.
    """

    def __init__(self, name: str, flags: Namespace, asked_workers: int | None) -> None:
        """Takes what `parse` gives, and --workers. Refuses flags with which no job could run."""
        self.name, self.flags, self._asked_workers = name, flags, asked_workers
        master = flags.flink_master.strip()
        is_own_flink = master in ("[auto]", "[local]")
        is_embedded = not (flags.job_endpoint or flags.output_executable_path) and (
            name == "prism"
            or (name == "flink" and is_own_flink)
            or (name == "spark" and flags.spark_master_url.startswith("local"))
        )
        self._environment = flags.environment_type or ("LOOPBACK" if is_embedded else "DOCKER")
        self._in_docker = self._environment == "DOCKER"
        images = [flags.sdk_container_image, flags.worker_harness_container_image]
        images += [flags.environment_config]
        images += [o for o in flags.environment_options or () if "docker_container_image" in o]
        self._machine = flags.machine_type or _MACHINE
        self._cpu_machine = _CPU_MACHINE.fullmatch(self._machine)
        self._machine_cores = int(self._cpu_machine[1]) if self._cpu_machine else 1
        self._services = str([flags.dataflow_service_options, flags.experiments])

        self.submits = not (
            flags.dry_run or flags.template_location or flags.output_executable_path
        )
        self.workers_are_here = self._environment == "LOOPBACK" or (
            self._environment == "PROCESS" and is_embedded
        )
        self.has_stock_image = self._in_docker and all(
            map(_STOCK_IMAGE.search, filter(None, images))
        )
        has_uber_jar = flags.spark_submit_uber_jar or (
            flags.flink_submit_uber_jar and not is_own_flink
        )
        self.starts_java = name in ("flink", "spark") and not (flags.job_endpoint or has_uber_jar)
        self.flink_master = (
            master if name == "flink" and self.submits and not is_own_flink else None
        )
        self._ends_with_command = (
            self.workers_are_here
            or is_embedded
            or (
                flags.job_endpoint == "embed"
                or (name == "spark" and self.starts_java and self.submits)
            )
        )
        self.workers = asked_workers or (
            usable_cores() if self.workers_are_here else CLUSTER_WORKERS
        )
        if name == "dataflow" and flags.num_workers:
            self.workers = flags.num_workers * self._machine_cores
        elif name == "dataflow" and flags.max_num_workers:
            most = flags.max_num_workers * self._machine_cores
            self.workers = min(asked_workers or most, most)
        elif flags.parallelism > 0:
            self.workers = flags.parallelism
        self._check()

    def defaults(self, tasks: int, slots: int = 0) -> list[str]:
        """Returns flags to go before the user's, since a runner cannot size a task from its number.

        Args:
            tasks: How many the largest stage has.
            slots: How many Flink can run at once, if that is known.
        """
        flags = self.flags
        # The main session would ship a calling script's variables. An older Beam leaves it out.
        added = list(filter(is_known, ["--no_save_main_session"]))
        added += ["--experiments=disable_logging_submission_environment"]  # a slow `pip freeze`
        if self.name == "dataflow":
            return added + self._dataflow_defaults(tasks)
        if self._in_docker and flags.sdk_container_image:
            added += [f"--environment_config={flags.sdk_container_image}"]  # only this one is read
        if self.name in ("flink", "spark"):
            # 0 is a worker for each core. Processes share a cache, and containers do not.
            added += [f"--sdk_worker_parallelism={1 if self._in_docker else 0}"]
        if self.name == "flink":
            # Flink 2 runs every portable job in streaming mode, and cannot be told otherwise. It
            # then needs all its slots at once, and by default does not restart a job that fails.
            parallelism = min(self._asked_workers or slots or self.workers, tasks)
            added += [f"--parallelism={parallelism}"]
            added += [f"--number_of_execution_retries={_FLINK_RETRIES}"]
        elif self.name == "portable" and self._asked_workers:
            added += [f"--parallelism={self._asked_workers}"]
        return added

    def _dataflow_defaults(self, tasks: int) -> list[str]:
        flags, is_prime = self.flags, "enable_prime" in self._services
        machines = flags.num_workers or self._machines(min(self.workers, tasks))
        added = [f"--num_workers={machines}", f"--disk_size_gb={_DISK_GB}"]
        if not is_prime:
            added += [f"--machine_type={_MACHINE}"]
        if not flags.max_num_workers:
            # Without a limit, a pool that scales may grow to a thousand machines or more.
            scales = is_prime or flags.autoscaling_algorithm not in (None, "NONE")
            added += [f"--max_num_workers={machines}" if scales else "--autoscaling_algorithm=NONE"]
        return added

    def _machines(self, cores: int) -> int:
        return math.ceil(cores / self._machine_cores)

    def notices(self, paths: Iterable[str]) -> Iterator[str]:
        """Yields what the user should hear before a job with these paths starts."""
        flags = self.flags
        if self.name == "dataflow":
            most = flags.max_num_workers or self._machines(self.workers)
            kind = "Prime" if "enable_prime" in self._services else self._machine
            yield f"Dataflow will start at most {counted(most, f'{kind} machine')}."
        elif self._in_docker and self.name in ("flink", "spark"):
            yield (
                "Each worker container keeps its own copy of the genome, and writes on one core. "
                "So a machine runs one, unless --sdk_worker_parallelism says otherwise. "
                "EXTERNAL or PROCESS workers share a copy and use every core."
            )
        names = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ACCESS_KEY_ID", "AWS_PROFILE")
        found = [name for name in names if os.environ.get(name)]
        if found and self._in_docker and any(path.startswith("s3://") for path in paths):
            advice = "Give their machines a role, or build the settings into your image"
            if self.name != "dataflow":
                advice += ", or use --environment_type EXTERNAL or PROCESS"
            yield f"Workers in Docker do not get {' or '.join(found)} from here. {advice}."

    def check_can_be_left(self) -> None:
        """Refuses --no-wait for a job that needs something which ends with this process."""
        if self._ends_with_command:
            raise InputError("--no-wait needs a cluster: this job would end with the command.")
        if self._stages_here():
            raise InputError(
                "With --no-wait, the packages for Flink's workers would be deleted as this command "
                "exits. Name an image that has them with --sdk_container_image, or a folder to "
                "keep them in with --artifacts_dir."
            )

    def _stages_here(self) -> bool:
        """Returns whether Flink's workers fetch packages from this process's temporary folder."""
        flags = self.flags
        has_packages = self.has_stock_image or (
            self._in_docker
            and (flags.requirements_file or flags.extra_packages or flags.setup_file)
        )
        return bool(
            self.flink_master and self.starts_java and has_packages and not flags.artifacts_dir
        )

    def _check(self) -> None:
        flags = self.flags
        if self.name not in RUNNERS and "." not in flags.runner:
            names = [f"{name.title()}Runner" for name in ("direct", *RUNNERS)]
            near = suggest(flags.runner, names) or f" Use one of {', '.join(names)}."
            raise InputError(f"There is no runner {quote(flags.runner)}.{near}")
        if self.name == "portable" and not flags.job_endpoint:
            raise InputError("PortableRunner needs --job_endpoint, the job service's host:port.")
        if flags.sdk_container_image and not self._in_docker:
            raise InputError(
                f"--sdk_container_image has no effect on {self._environment} workers. Leave it "
                "out, or give --environment_type DOCKER."
            )
        if self.name == "dataflow":
            self._check_dataflow()
        if not self.flink_master or _THIS_MACHINE.fullmatch(self.flink_master):
            return
        if self._environment == "LOOPBACK":
            raise InputError(
                "Flink on another machine cannot reach LOOPBACK workers on this one. Give "
                "--environment_type DOCKER, EXTERNAL or PROCESS."
            )
        if self._stages_here():
            raise InputError(
                "Flink's workers could not fetch their packages from this machine. Name an image "
                "that has them with --sdk_container_image, or a folder that this machine and every "
                "TaskManager can reach with --artifacts_dir."
            )

    def _check_dataflow(self) -> None:
        flags = self.flags
        needed = ("project", "region", "temp_location")
        if missing := [f"--{name}" for name in needed if not getattr(flags, name)]:
            raise InputError(f"DataflowRunner needs {' and '.join(missing)}.")
        if not flags.temp_location.startswith("gs://"):
            raise InputError("Dataflow's --temp_location must be a gs:// folder.")
        counts = [n for n in (flags.num_workers, flags.max_num_workers) if n is not None]
        if counts != sorted(counts) or min(counts, default=1) < 1:
            raise InputError("--num_workers must be at least 1, and at most --max_num_workers.")
        has_accelerator = "accelerator" in f"{self._services}{flags.resource_hints}"
        if (has_accelerator or not self._cpu_machine) and not counts:
            raise InputError(
                f"genobeam does not choose how many {quote(self._machine)} machines to pay for, "
                "since they have accelerators or their name does not give their cores. Give "
                "--num_workers."
            )
        imports.require("gcp", "DataflowRunner", "google.cloud.dataflow")
