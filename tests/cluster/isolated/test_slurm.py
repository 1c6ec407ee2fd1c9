"""Builds on real Slurm, with two nodes."""

import json
import re
import signal
import stat
import sys
from collections import Counter
from types import SimpleNamespace

import distributed
import psutil
import pytest
from cluster.isolated.slurm_cluster import NODES
from cluster.rig import local_files
from cluster.servers import free_port
from faults.processes import BIN, RESUME, VALIDATE, WRITE, Run, wait_for
from helpers import COMMAND, shard_bytes
from predict import linear

from genobeam.pipeline.cli.main import main


def words(inputs, out, *options, workers=2):
    options = ["interface=lo", "cores=1", "queue=cpu", "walltime=00:20:00", *options]
    by_key = {option.partition("=")[0]: option for option in options}
    flags = [word for option in by_key.values() for word in ("--cluster-option", option)]
    job = inputs / "job.yaml"
    return ["build", job, "--out", out, "--cluster", "slurm", "--workers", workers, *flags]


def nth(gate, n):
    return (*gate[:2], n)


def slurm_says(pid, variable):
    return psutil.Process(pid).environ()[variable]


def listening(pid):
    found = psutil.Process(pid).net_connections("inet")
    return [socket.laddr for socket in found if socket.status == psutil.CONN_LISTEN]


def is_let_in(address, security):
    try:
        distributed.Client(address, security=security, timeout=60, set_as_default=False).close()
    except OSError:
        return False
    return True


@pytest.fixture(scope="module")
def other_job(slurm):
    """The same user's job, of the same name, which waits for ever."""
    held = ["sbatch", "--parsable", "--hold", "--job-name=genobeam", "--wrap=true"]
    return slurm.call(*held).strip()


@pytest.fixture(scope="module")
def observed(slurm, other_job, inputs, tmp_path_factory):
    """One build, held in each stage until two workers are in it. One is cancelled in the last."""
    folder = tmp_path_factory.mktemp("observed")
    seen = SimpleNamespace(out=folder / "Ann's 100% $et", nodes={})
    gates = {"bin": nth(BIN, 1), "write": nth(WRITE, 1), "validate": nth(VALIDATE, 2)}
    seen.run = run = Run(folder / "run", [*COMMAND, *words(inputs, seen.out), "--json"], **gates)
    try:
        for stage in gates:
            pids = run.reach(stage, 2)
            seen.nodes[stage] = sorted(slurm_says(pid, "SLURMD_NODENAME") for pid in pids)
            if stage == "bin":
                look_at_the_scheduler(seen, pids[0])
                wait_for(lambda: "2 running" in run.err)
            if stage == "validate":
                seen.first_jobs = set(slurm.queue())
                slurm.call("scancel", slurm_says(pids[0], "SLURM_JOB_ID"))
                wait_for(lambda: not psutil.pid_exists(pids[0]))  # noqa: B023
                seen.new_jobs = wait_for(lambda: set(slurm.queue()) - seen.first_jobs)
            run.open(stage)
        assert run.wait() == 0, run.err
    finally:
        run.kill()
    return seen


def look_at_the_scheduler(seen, worker):
    (key,) = seen.out.glob(".genobeam/*/key.pem")
    seen.modes = [stat.S_IMODE(path.stat().st_mode) for path in (key.parent, key)]
    seen.ports, seen.worker_ports = listening(seen.run.process.pid), listening(worker)
    address, certificate = f"127.0.0.1:{seen.ports[0].port}", str(key.with_name("certificate.pem"))
    ours = {"tls_client_cert": certificate, "tls_client_key": str(key)}
    other = distributed.Security.temporary()
    others = {"tls_client_cert": other.tls_client_cert, "tls_client_key": other.tls_client_key}
    seen.let_in = {
        "no TLS": is_let_in(f"tcp://{address}", None),
        **{
            name: is_let_in(
                f"tls://{address}", distributed.Security(tls_ca_file=certificate, **keys)
            )
            for name, keys in {"another key": others, "the key": ours}.items()
        },
    }


def test_slurm_gives_the_bytes_of_a_local_build(observed, expected):
    assert local_files(observed.out) == expected
    assert any(name.endswith(".tfr") for name in expected) and "targets.txt" in expected


def test_each_stage_runs_on_both_nodes(observed):
    assert observed.nodes == {stage: list(NODES) for stage in ("bin", "write", "validate")}


def test_a_cancelled_job_is_replaced_and_costs_only_its_running_task(observed, expected):
    shards = [name for name in expected if name.endswith(".tfr")]
    written = Counter(text.rpartition("/")[2] for _, text in observed.run.logged("os.rename"))
    assert len(observed.new_jobs) == 1
    assert [written[shard.rpartition("/")[2]] for shard in shards] == [1] * len(shards)
    # The cancelled worker had finished a validation, and was held before it finished another.
    validations = [text for _, text in observed.run.logged("os.rename") if "/jobs/results/" in text]
    assert len(validations) == len(shards)


def test_the_queue_is_left_with_only_the_other_job(observed, slurm, other_job):
    wait_for(lambda: list(slurm.queue()) == [other_job])


def test_only_a_client_with_the_keys_is_let_in(observed):
    assert observed.modes == [0o700, 0o600]
    assert observed.let_in == {
        "no TLS": False,
        "another key": False,
        "the key": True,
    }


def test_the_scheduler_serves_no_dashboard(observed):
    assert [address.ip for address in observed.ports] == ["127.0.0.1"]
    assert {address.ip for address in observed.worker_ports} == {"127.0.0.1"}


def test_progress_shows_jobs_and_tasks_and_the_result_has_counters(observed):
    assert re.search(r"Slurm jobs: 0 queued, 2 running\. Tasks: \d+ of \d+ done", observed.run.err)
    records = len((observed.out / "sequences.bed").read_text().splitlines())
    counters = json.loads(observed.run.out)["counters"]
    assert (counters["windows_written"], counters["windows_validated"]) == (records, records)


def test_ctrl_c_cancels_our_jobs_and_the_same_command_resumes(
    slurm, other_job, inputs, expected, start, tmp_path
):
    """The nodes have room for two of the three jobs, so work starts while one still waits."""
    command = words(inputs, tmp_path / "out", workers=3)
    run = start(*command, write=nth(WRITE, 2))
    run.reach("write")
    assert len(slurm.queue()) == 4
    assert re.search(r"Slurm jobs: [1-3] queued, [0-2] running\. Tasks: 0 of \d+ done", run.err)
    run.signal_all(signal.SIGINT)
    assert run.wait() == 130
    assert run.err.endswith(f"Stopped. {RESUME}\n")
    wait_for(lambda: list(slurm.queue()) == [other_job])
    assert not list((tmp_path / "out").rglob("*.pem"))

    again = start(*command, "--json")
    assert again.wait() == 0, again.err
    assert json.loads(again.out)["counters"]["windows_kept"] > 0
    assert local_files(tmp_path / "out") == expected


def test_convert_runs_in_a_job_of_two_worker_processes(slurm, local, start, tmp_path):
    convert = ["convert", str(local), "--encoding", "index", "--records-per-shard", "8", "--out"]
    assert main([*convert, str(tmp_path / "here"), "--workers", "1"]) == 0
    flags = words(tmp_path, "", "cores=2", "job_cpu=1")[4:]
    run = start(*convert, tmp_path / "there", *flags, write=nth(WRITE, 1))

    assert len({slurm_says(pid, "SLURM_JOB_ID") for pid in run.reach("write", 2)}) == 1
    run.open("write")
    assert run.wait() == 0, run.err
    assert shard_bytes(tmp_path / "there") == shard_bytes(tmp_path / "here")


def test_a_sites_settings_apply_and_the_users_variables_hide_no_job(
    slurm, other_job, inputs, start, tmp_path, monkeypatch
):
    (tmp_path / "jobqueue.yaml").write_text(
        "jobqueue:\n  slurm:\n    memory: 3GiB\n    env-extra: [echo from the site]\n"
        "    log-directory: $SITE/logs\n    shared-temp-directory: $SITE/keys\n"
        f"    scheduler-options: {{port: {(port := free_port())}, dashboard_address: null}}\n"
    )
    filters = ("SQUEUE_PARTITION", "SCANCEL_PARTITION", "SBATCH_PARTITION")
    with monkeypatch.context() as patch:
        for name in filters:
            patch.setenv(name, "gpu")
        patch.setenv("DASK_CONFIG", str(tmp_path / "jobqueue.yaml"))
        patch.setenv("SITE", str(tmp_path))
        run = start(*words(inputs, tmp_path / "out", workers=3), write=nth(WRITE, 1))

    worker = run.reach("write", 2)[0]
    assert slurm_says(worker, "SLURM_MEM_PER_NODE") == "3072"
    assert [address.port for address in listening(run.process.pid)] == [port]
    assert list(tmp_path.glob("keys/*/key.pem"))
    run.signal_all(signal.SIGINT)
    assert run.wait() == 130
    wait_for(lambda: list(slurm.queue()) == [other_job])  # the third job was still waiting
    logs = {log.stem: log.read_text() for log in tmp_path.glob("logs/*/*.log")}
    assert logs.keys() <= {"job0", "job1", "job2"} and logs["job0"].startswith("from the site")


def test_a_refused_submission_shows_slurms_message(slurm, inputs, start, tmp_path):
    run = start(*words(inputs, tmp_path / "out", "queue=gpu"))
    assert run.wait() == 2
    assert "Error: Slurm refused a job: sbatch: error: invalid partition specified: gpu" in run.err


def test_jobs_that_cannot_start_end_the_build_with_their_log(slurm, inputs, start, tmp_path):
    run = start(*words(inputs, tmp_path / "out", "python=/no/such/python"))
    assert run.wait() == 1
    assert "jobs in a row ended before their workers connected" in run.err
    assert "/no/such/python: No such file or directory" in run.err


def test_a_folder_that_the_nodes_do_not_share_is_refused_before_any_work(
    slurm, other_job, inputs, start, tmp_path
):
    scratch, python = tmp_path / "scratch", tmp_path / "python"
    scratch.mkdir()
    hide = f'mount -t tmpfs none {scratch} && exec {sys.executable} "$@"'
    python.write_text(f"#!/bin/sh\nexec unshare --mount sh -c '{hide}' - \"$@\"\n")
    python.chmod(0o755)
    command = words(inputs, tmp_path / "out", f"python={python}", workers=1)
    run = start(*command, "--scratch", scratch)

    assert run.wait() == 2
    assert f"A worker cannot find {scratch}" in run.err
    assert not list(tmp_path.rglob("*.tfr"))
    wait_for(lambda: list(slurm.queue()) == [other_job])


def test_variants_are_scored_on_slurm_by_a_model_from_a_function(slurm, start, tmp_path):
    pytest.importorskip("torch")
    variants = linear.build_variants(tmp_path, records_per_shard=2)
    model = tmp_path / "my_model.py"
    model.write_text(
        "import torch\n"
        "def count_a():\n"
        "    model = torch.nn.Conv1d(4, 1, 4, stride=4, bias=False)\n"
        "    model.weight.data[:] = torch.tensor([[1], [0], [0], [0]])\n"
        "    return model\n"
    )
    on_slurm = words(tmp_path, tmp_path / "out", workers=1)[2:]
    run = start("predict", variants, "--model", f"{model}:count_a", "--scores", "SUM", *on_slurm)
    assert run.wait() == 0, run.err
    assert linear.scores_in(tmp_path / "out", ["SUM"]).ravel().tolist() == [-1, -2, 1.5]
