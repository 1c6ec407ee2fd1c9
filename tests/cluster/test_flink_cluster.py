"""A real Flink, from deploy/local_flink.py, without Beam's job server. flink_jobs.py needs that."""

import json
import signal
import subprocess
import threading
from pathlib import Path

import apache_beam as beam
import psutil
from cluster import flink, servers
from cluster.rig import wait_until

from genobeam.pipeline.cli.main import main
from genobeam.pipeline.runners.beam_flink import FlinkJob


def test_the_script_starts_two_task_managers_on_loopback_and_stops_them():
    with flink.cluster() as cluster:
        wait_until(lambda: cluster.get("overview")["slots-total"] >= 2)  # offered after joining
        managers = cluster.get("taskmanagers")["taskmanagers"]
        slots = {manager["id"]: manager["slotsNumber"] for manager in managers}
        assert slots == {"taskmanager-1": 1, "taskmanager-2": 1}
        processes = [psutil.Process(pid) for pid in cluster.pids.values()]
        listening = {
            connection.laddr.ip.removeprefix("::ffff:")
            for process in processes
            for connection in process.net_connections()
            if connection.status == "LISTEN"
        }
        assert listening == {servers.HOST}
    assert all(map(flink.has_ended, processes))
    assert flink.script("status").returncode == 1


class JobServer:
    """Stands for Beam's: it answers first and submits later, and its `cancel` does nothing."""

    state = "RUNNING"

    def __init__(self, cluster, folder):
        (jars,) = servers.WORK.glob("flink-*/pyflink/lib")
        program = Path(__file__).with_name("IdleJob.java")
        self._command = ["java", "-XX:TieredStopAtLevel=1", "-cp", f"{jars}/*", program]
        self._command += [*cluster.master.split(":"), folder]
        self.options, self.clients = [], []

    def run(self, pipeline):
        self.options.append(options := pipeline.options.get_all_options())
        command = [*self._command, options["job_name"]]
        self.clients.append(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        return self

    def wait_until_finish(self):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        threading.Event().wait()

    def cancel(self):
        pass


def test_a_job_gets_the_free_slots_and_ctrl_c_cancels_it_alone(
    inputs, tmp_path, monkeypatch, capfd
):
    def states():
        return {job["jid"]: job["state"] for job in cluster.get("jobs/overview")["jobs"]}

    (tmp_path / "empty").mkdir()
    with flink.cluster() as cluster:
        server = JobServer(cluster, tmp_path / "empty")
        watched = FlinkJob(cluster.master, "nightly")
        monkeypatch.setattr(beam.Pipeline, "run", lambda pipeline: server.run(pipeline))
        words = ["build", f"{inputs}/job.yaml", "--shared-paths", "--job_name=nightly", "--json"]
        words += [flag for flag in cluster.flags if not flag.startswith("--parallelism")]

        assert main([*words, f"--out={tmp_path}/left", "--no-wait"]) == 0
        left = json.loads(capfd.readouterr().out)["job_id"]
        assert list(states()) == [left]
        assert (watched.version(), watched.find(), watched.last_failure()) == ("2.2", left, "")
        wait_until(lambda: cluster.get("overview")["slots-available"] == 1)

        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            assert main([*words, f"--out={tmp_path}/stopped"]) == 130
        finally:
            signal.signal(signal.SIGINT, before)
        wait_until(lambda: "CANCELED" in states().values())
        assert len(states()) == 2 and states()[left] == "RUNNING"
        assert [options["parallelism"] for options in server.options] == [2, 1]
        for client in server.clients:
            client.kill()
            client.wait()
