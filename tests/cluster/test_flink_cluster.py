"""deploy/local_flink.py starts and stops a real Flink. flink_jobs.py runs Beam jobs on it."""

import psutil
from cluster import flink, servers


def test_the_script_starts_two_task_managers_on_loopback_and_stops_them():
    with flink.cluster() as cluster:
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
