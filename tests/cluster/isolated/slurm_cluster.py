"""Real Slurm on loopback: a controller, and two nodes of one core each."""

import contextlib
import getpass
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from cluster.servers import HOST, free_port
from faults.processes import wait_for

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
NODES = ("node1", "node2")
_SETTINGS = """\
ClusterName=test
SlurmctldHost={machine}({host})
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=2
{nodes}
PartitionName=cpu Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def call(self, *command):
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def queue(self):
        """{id: node} of every job that has not ended. A waiting job has no node."""
        lines = self.call("squeue", "--noheader", "--format=%i,%N").split()
        return dict(line.split(",") for line in lines)


@contextlib.contextmanager
def running():
    """Also points Slurm's commands at it, in this process and its children."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", _configure(folder))

        def start(*command):
            log = stack.enter_context(open(folder / f"{command[0]}.log", "a"))
            server = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(server.terminate)

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        slurm = Slurm()
        wait_for(lambda: slurm.call("sinfo", "-h", "-N", "-o", "%t").split() == ["idle", "idle"])
        stack.callback(slurm.call, "scancel", "--partition=cpu")
        yield slurm


def _configure(folder):
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    machine = socket.gethostname().partition(".")[0]
    nodes = [
        f"NodeName={node} NodeHostname={machine} NodeAddr={HOST} Port={free_port()} "
        "CPUs=1 RealMemory=4096"
        for node in NODES
    ]
    settings = _SETTINGS.format(
        machine=machine,
        host=HOST,
        port=free_port(),
        user=getpass.getuser(),
        folder=folder,
        nodes="\n".join(nodes),
    )
    (folder / "slurm.conf").write_text(settings)
    return str(folder / "slurm.conf")
