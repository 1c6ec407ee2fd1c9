"""A Flink cluster on loopback: one JobManager and two TaskManagers with one slot each.

Beam's Python workers are children of the TaskManagers. They use the interpreter and the
environment of `start`, and each TaskManager has a GENOBEAM_CACHE of its own. Needs Java 17.
"""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from importlib import metadata
from pathlib import Path

FLINK_VERSION = "2.2.1"
FLINK_MINOR = FLINK_VERSION.rpartition(".")[0]
JOB_SERVER = f"beam-runners-flink-{FLINK_MINOR}-job-server"
HOST = "127.0.0.1"
TASK_MANAGERS = ("taskmanager-1", "taskmanager-2")
JOB_MANAGER_CLASS = "org.apache.flink.runtime.entrypoint.StandaloneSessionClusterEntrypoint"
TASK_MANAGER_CLASS = "org.apache.flink.runtime.taskexecutor.TaskManagerRunner"
OPENED_PACKAGES = ("lang", "net", "io", "nio", "time", "util", "util.concurrent")
SETTINGS = {
    "jobmanager.rpc.address": HOST,
    "jobmanager.bind-host": HOST,
    "rest.address": HOST,
    "rest.bind-address": HOST,
    "taskmanager.host": HOST,
    "taskmanager.bind-host": HOST,
    "taskmanager.numberOfTaskSlots": 1,
    "taskmanager.cpu.cores": 1,
    "taskmanager.memory.task.heap.size": "512m",
    "taskmanager.memory.task.off-heap.size": "128m",
    "taskmanager.memory.managed.size": "128m",
    "taskmanager.memory.framework.heap.size": "128m",
    "taskmanager.memory.framework.off-heap.size": "128m",
    "taskmanager.memory.network.min": "128m",
    "taskmanager.memory.network.max": "128m",
    "taskmanager.memory.jvm-metaspace.size": "256m",
    "taskmanager.memory.jvm-overhead.min": "192m",
    "taskmanager.memory.jvm-overhead.max": "192m",
    # Otherwise Flink sizes a stage by its input bytes, and a list of tasks gets one slot.
    "execution.batch.adaptive.auto-parallelism.enabled": "false",
    "heartbeat.interval": "1s",
    "heartbeat.timeout": "15s",
    "restart-strategy.type": "fixed-delay",
    "restart-strategy.fixed-delay.attempts": 4,
    "restart-strategy.fixed-delay.delay": "3s",
}
LOG_SETTINGS = """\
rootLogger.level = INFO
rootLogger.appenderRef.out.ref = out
appender.out.name = out
appender.out.type = Console
appender.out.layout.type = PatternLayout
appender.out.layout.pattern = %d %p %c{1} %m%n
"""


def job_server_jar(work: Path) -> Path:
    return work / f"{JOB_SERVER}-{metadata.version('apache-beam')}.jar"


def install(work: Path) -> None:
    """Fetch the Flink jars with pip."""
    target = work / f"flink-{FLINK_VERSION}"
    if not target.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
        subprocess.run([*pip, target, f"apache-flink-libraries=={FLINK_VERSION}"], check=True)


def install_job_server(work: Path) -> None:
    """Fetch Beam's job server with Maven. Without it Flink starts, but runs no Beam job."""
    if not job_server_jar(work).exists():
        artifact = f"org.apache.beam:{JOB_SERVER}:{metadata.version('apache-beam')}"
        maven = ["mvn", "-B", "-q", "dependency:copy", f"-Dartifact={artifact}"]
        if subprocess.run([*maven, f"-DoutputDirectory={work}"], cwd=work).returncode:
            sys.exit(f"Maven could not fetch {artifact}.")


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def launch(work: Path, name: str, main_class: str, settings: dict[str, object]) -> int:
    """Start one Flink process as the leader of a process group that its workers join."""
    home = work / "run" / name
    (home / "tmp").mkdir(parents=True)
    settings = settings | {"taskmanager.resource-id": name, "io.tmp.dirs": home / "tmp"}
    (home / "config.yaml").write_text("".join(f"{k}: {v}\n" for k, v in settings.items()))
    (home / "log4j2.properties").write_text(LOG_SETTINGS)
    command = [
        "java",
        "-Xmx768m",
        "-XX:+UseSerialGC",
        "-XX:TieredStopAtLevel=1",
        f"-Djava.io.tmpdir={home / 'tmp'}",
        f"-Dlog4j.configurationFile={home / 'log4j2.properties'}",
        *(f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in OPENED_PACKAGES),
        *("-cp", str(work / f"flink-{FLINK_VERSION}" / "pyflink" / "lib" / "*")),
        *(main_class, "--configDir", str(home)),
    ]
    with (home / "log").open("wb") as log:
        return subprocess.Popen(
            command,
            env=os.environ | {"GENOBEAM_CACHE": str(home / "cache")},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ).pid


def members(work: Path, group: int) -> bool:
    """Whether the group has a live process of this cluster, and not a reused id."""
    ps = ["ps", "-A", "-ww", "-o", "pgid=,args="]
    lines = subprocess.run(ps, capture_output=True, text=True, errors="replace").stdout
    return any(line.split()[0] == str(group) and str(work) in line for line in lines.splitlines())


def registered(master: str) -> int:
    """The number of TaskManagers that the JobManager knows."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://{master}/overview", timeout=5) as response:
            return int(json.load(response)["taskmanagers"])
    except OSError:
        return 0


def start(work: Path) -> None:
    """Start the cluster and print the Beam flags that select it."""
    if not (work / f"flink-{FLINK_VERSION}").exists():
        sys.exit("Flink is not installed: run `install` first.")
    if (work / "flink.json").exists():
        sys.exit("A cluster was already started here: run `stop` first.")
    shutil.rmtree(work / "run", ignore_errors=True)
    (work / "run").mkdir()
    boot = work / "run" / "boot"
    worker = [sys.executable, str(Path(__file__).resolve().with_name("flink_worker.py"))]
    boot.write_text(f'#!/bin/sh\nexec {shlex.join([*worker, f"--work={work}"])} "$@"\n')
    boot.chmod(0o755)

    rest_port, rpc_port = free_ports(2)
    settings = SETTINGS | {"rest.port": rest_port, "jobmanager.rpc.port": rpc_port}
    master = f"{HOST}:{rest_port}"
    flags = [
        "--runner=FlinkRunner",
        f"--flink_master={master}",
        f"--flink_version={FLINK_MINOR}",
        f"--flink_job_server_jar={job_server_jar(work)}",
        f"--parallelism={len(TASK_MANAGERS)}",
        "--sdk_worker_parallelism=1",
        "--environment_type=PROCESS",
        f"--environment_config={json.dumps({'command': str(boot)})}",
    ]
    pids = {"jobmanager": launch(work, "jobmanager", JOB_MANAGER_CLASS, settings)}
    pids |= {name: launch(work, name, TASK_MANAGER_CLASS, settings) for name in TASK_MANAGERS}
    state = {"master": master, "pids": pids, "flags": flags}
    (work / "flink.json").write_text(json.dumps(state, indent=2))

    deadline = time.monotonic() + 120
    while registered(master) < len(TASK_MANAGERS):
        time.sleep(0.5)
        if time.monotonic() > deadline or not all(members(work, pid) for pid in pids.values()):
            stop(work)
            sys.exit(f"Flink did not start: see the logs under {work / 'run'}.")
    if not job_server_jar(work).exists():
        print(f"Beam jobs cannot run until {job_server_jar(work)} exists.", file=sys.stderr)
    print(shlex.join(flags))


def stop(work: Path) -> None:
    """End every process of the cluster, workers included. The logs stay."""
    state = work / "flink.json"
    if state.exists():
        for pid in json.loads(state.read_text())["pids"].values():
            while members(work, pid):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
                time.sleep(0.1)
        state.unlink()


def status(work: Path) -> None:
    """Print the state as JSON, and fail unless both TaskManagers are registered."""
    if not (work / "flink.json").exists():
        sys.exit("No cluster is running.")
    state = json.loads((work / "flink.json").read_text())
    state["taskmanagers"] = registered(state["master"])
    print(json.dumps(state, indent=2))
    sys.exit(0 if state["taskmanagers"] == len(TASK_MANAGERS) else 1)


def main() -> None:
    commands = {
        command.__name__.replace("_", "-"): command
        for command in (install, install_job_server, start, stop, status)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--work", type=Path, default=Path(".cluster"), help="the work folder")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    commands[args.command](args.work.resolve())


if __name__ == "__main__":
    main()
