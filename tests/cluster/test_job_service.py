"""Jobs on Beam's portable job service, whose workers have their own processes and caches."""

import contextlib
import ipaddress
import json
import shutil
import signal
import subprocess
import time
from unittest.mock import ANY

import psutil
import pytest
from cluster import servers
from cluster.job_service import JobService
from cluster.rig import SHARD_UPLOAD, example_job, local_files, running, started, wait_until
from helpers import COMMAND, manifest

import genobeam


@pytest.fixture(scope="module")
def service(tmp_path_factory, relays):
    with contextlib.closing(JobService(tmp_path_factory.mktemp("service"))) as service:
        service.start()
        yield service


def test_a_build_on_shared_paths_gives_the_local_bytes(service, cli, inputs, local, tmp_path):
    words = ["build", inputs / "job.yaml", "--out", tmp_path / "out"]
    result = cli(*words, *service.flags, "--shared-paths", "--json")
    assert result.status == 0, result.err
    assert local_files(tmp_path / "out") == local_files(local)
    facts, shards_and_indexes = manifest(local), [*local.glob("*/*.tfr"), *local.glob("*/*.idx")]
    assert result.json["counters"] == {
        "windows_written": sum(facts["splits"].values()),
        "windows_validated": sum(facts["splits"].values()),
        "bytes": sum(path.stat().st_size for path in shards_and_indexes),
        "dropped": 0,
    }
    assert {"plan", "bin", "write", "validate"} <= set(result.json["seconds"])
    assert all(f"{stage}: 100%" in result.err for stage in ("tracks", "Writing", "Validating"))


def test_the_ready_flink_job_is_planned_and_built(service, s3, cli, tmp_path):
    with servers.reserved_port() as no_flink:
        blanks = {"JOBMANAGER:8081": f"{servers.HOST}:{no_flink}", "localhost:50000": service.pool}
        job = example_job("example-flink.yaml", blanks, s3, tmp_path)
        assert cli("plan", job).status == 0
        result = cli("build", job, "--job_endpoint", service.endpoint, "--json")
    assert result.status == 0, result.err
    here = ["--runner=DirectRunner", "--out", tmp_path / "out", "--scratch", tmp_path / "scratch"]
    assert cli("build", job, *here).status == 0
    shards = s3.files(f"{result.json['out']}/tfrecords")
    assert shards and shards == local_files(tmp_path / "out/tfrecords")


def test_a_job_may_outlast_the_job_servers_timeout(service, s3, cli, expected):
    with s3.relay.rule(SHARD_UPLOAD, lambda: time.sleep(1)):
        result = cli(*s3.build(*service.flags, "--job_server_timeout=2"))
    assert result.status == 0, result.err
    assert s3.files() == expected


def test_on_s3_both_workers_work_and_each_copies_the_genome_once(
    service, s3, cli, inputs, expected
):
    assert cli("plan", f"{s3.inputs}/job.yaml").status == 0  # so the launcher has its own copy
    for cache in service.caches:
        shutil.rmtree(cache, ignore_errors=True)
    s3.relay.log.clear()
    result = cli(*s3.build(*service.flags, "--verbose"))
    assert result.status == 0, result.err
    fetched = sum(size for request, size in s3.relay.log if request.endswith("/genome.fa "))
    size, signature = (inputs / "genome.fa").stat().st_size, 8  # which the launcher looks at
    assert size + signature < fetched <= 2 * size + signature
    assert [len(list(cache.glob("*/genomes/*/genome.fa"))) for cache in service.caches] == [1, 1]
    assert s3.files() == expected
    assert servers.SECRET not in result.out + result.err


def test_without_waiting_the_graph_commits_moves_latest_and_unlocks(service, s3, cli, expected):
    words = s3.build(*service.flags, "--json", out=f"{s3.url}/{{fingerprint}}")
    with s3.relay.stalling(SHARD_UPLOAD) as held:
        launch = [*COMMAND, *words, "--no-wait", "--lease-seconds", "5"]
        said = json.loads(subprocess.run(launch, capture_output=True, check=True).stdout)
        assert said["status"] == "submitted"
        wait_until(lambda: held)

        def lease_ends():
            return json.loads(s3.fs.cat_file(f"{said['out']}/.genobeam/lock/lease-1"))["expires"]

        left_by_launcher = lease_ends()
        wait_until(lambda: lease_ends() > max(left_by_launcher, time.time() + 3))
        assert cli(*words).status == 75
        assert "latest" not in s3.names(s3.url)
        job_files = s3.files(f"{said['out']}/.genobeam/jobs").values()
        assert job_files and not any(servers.SECRET.encode() in data for data in job_files)
    wait_until(lambda: s3.names(said["out"]) == sorted([*expected, ".published"]))
    assert s3.files(said["out"]) == expected | {"report.html": ANY, ".published": ANY}
    assert genobeam.open_dataset(s3.url).count() == sum(said["splits"].values())


def test_a_task_that_fails_is_told_in_a_few_lines_and_frees_the_output(service, s3, cli):
    with s3.relay.rule(SHARD_UPLOAD, lambda: 403):
        result = cli(*s3.build(*service.flags))
    message = result.err[result.err.index("Error: ") :]
    assert result.status == 1 and f"{s3.out}/tfrecords/" in message and "permissions" in message
    assert len(message.splitlines()) <= 3
    assert not [name for name in s3.names() if "lease" in name or "manifest" in name]


def test_after_a_worker_is_killed_ctrl_c_cancels_and_a_rerun_resumes(service, s3, cli, expected):
    with (
        s3.relay.stalling(SHARD_UPLOAD, skip=2, then="drop") as held,
        started(s3.build(*service.flags)) as launcher,
    ):
        wait_until(lambda: running(launcher) and len(held) == 2 and len(s3.receipts()) == 2)
        service.workers[0].kill()
        service.workers[0].wait()
        launcher.send_signal(signal.SIGINT)
        said = launcher.communicate()[1]
    service.start_worker(0)
    assert launcher.returncode in (1, 130) and "resume" in said
    result = cli(*s3.build(*service.flags, "--json"))
    assert result.json["status"] == "resumed", result.err
    assert result.json["counters"]["windows_kept"] > 0
    assert s3.files() == expected


def test_a_job_service_that_is_not_there_is_named_and_leaves_no_lease(s3, cli):
    flags = ["--runner=PortableRunner", "--environment_type=EXTERNAL", "--job_server_timeout=1"]
    with servers.reserved_port() as port:
        endpoint = f"{servers.HOST}:{port}"
        result = cli(
            *s3.build(*flags, "--job_endpoint", endpoint, "--environment_config", endpoint)
        )
    assert result.status == 1 and "Check --job_endpoint" in result.err
    assert not [name for name in s3.names() if "lease" in name]


def test_the_servers_listen_on_loopback_only(service):
    listening = {
        connection.laddr.ip.removeprefix("::ffff:")
        for process in psutil.Process().children(recursive=True)
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    }
    assert servers.HOST in listening
    assert all(ipaddress.ip_address(host).is_loopback for host in listening)
