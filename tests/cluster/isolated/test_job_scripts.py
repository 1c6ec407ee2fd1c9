"""LSF, SGE and PBS, by the scripts that they are sent. Their commands here are stand-ins."""

import shlex
import subprocess
import sys
from types import SimpleNamespace

import dask
import numpy as np
import pytest
from faults.processes import wait_for

from genobeam import BuildConfig, InputError
from genobeam.options.job_file import configured
from genobeam.pipeline.runners.batch import Jobs, JobScript, parse

ADDRESS = "tls://127.0.0.1:8786"
SITE = ["queue=cpu", "walltime=04:00"]


def script(kind, *options, workers=16, record_bytes=1000):
    source = SimpleNamespace(needs_tensorflow=False)
    plan = SimpleNamespace(source=source, record_bytes=np.array([record_bytes]))
    return JobScript(kind, parse(kind, options), plan, workers)


def text(made, log="/shared/log", keys=("/shared/certificate", "/shared/key")):
    return made.text(ADDRESS, "job0", keys, str(log))


@pytest.mark.parametrize(
    ("kind", "jobs", "directives"),
    [
        (
            "slurm",
            2,
            "-J genobeam; -p cpu; -n 1; --cpus-per-task=8; --mem=16G; -t 04:00; -o /dev/null",
        ),
        (
            "lsf",
            2,
            '-J genobeam; -q cpu; -n 8; -R "span[hosts=1]"; -M 17179870; -W 04:00; -o /dev/null',
        ),
        (
            "sge",
            16,
            "-N genobeam; -q cpu; -l mem_free=2048M; -l h_rt=04:00; -cwd; -j y; -o /dev/null",
        ),
        (
            "pbs",
            2,
            "-N genobeam; -q cpu; -l select=1:ncpus=8:mem=16GB; -l walltime=04:00; "
            "-o /dev/null; -j oe",
        ),
    ],
)
def test_sixteen_workers_are_asked_for(kind, jobs, directives):
    made = script(kind, *SITE)
    mark = {"slurm": "#SBATCH ", "lsf": "#BSUB ", "sge": "#$ ", "pbs": "#PBS "}[kind]
    lines = [line.removeprefix(mark) for line in text(made).splitlines() if line.startswith(mark)]
    assert (made.jobs, lines) == (jobs, directives.split("; "))


def test_large_records_get_more_memory_and_the_user_has_the_last_word():
    assert script("slurm", workers=1, record_bytes=94_000_000).memory == "3GiB"
    made = script("slurm", "cores=5", "memory=7GB", "job_extra_directives=--qos=low")
    assert made.jobs == 4
    assert {"#SBATCH --mem=7G", "#SBATCH --qos=low"} <= set(text(made).splitlines())


@pytest.mark.parametrize("kind", ["lsf", "sge", "pbs"])
def test_a_script_starts_a_worker_with_every_path_intact(kind, tmp_path, monkeypatch):
    folder = tmp_path / "Ann's $(touch made) 100%s"
    folder.mkdir()
    python = folder / "python"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$MODULE" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    made = script(kind, "job_script_prologue=export MODULE=loaded", f"local_directory={folder}")
    content = text(made, folder / "log", (f"{folder}/certificate", f"{folder}/key"))

    subprocess.run(["bash"], input=content, text=True, cwd=tmp_path, check=True)

    words = (folder / "log").read_text().splitlines()
    assert words[:4] == ["loaded", "-m", "distributed.cli.dask_worker", ADDRESS]
    assert words[words.index("--tls-key") + 1] == f"{folder}/key"
    assert words[words.index("--local-directory") + 1] == str(folder)
    assert "--no-dashboard" in words and "hunter2" not in content
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("kind", "commands", "answer", "listed", "cancelled"),
    [
        ("lsf", "bsub bjobs bkill", "Job <$n> is submitted to queue <cpu>.", "$n ann RUN", "1 2"),
        ("sge", "qsub qstat qdel", "Your job $n (genobeam) has been submitted", "  $n 0.5", "1 2"),
        ("pbs", "qsub qstat qdel", "$n.head.example", "$n.he ann", "1.head.example 2.head.example"),
    ],
)
def test_a_limit_on_jobs_is_reported_and_only_accepted_jobs_are_cancelled(
    kind, commands, answer, listed, cancelled, tmp_path, monkeypatch
):
    programs = [
        f'cat >> scripts; n=$(grep -c "^#!" scripts); echo "Down on the 24th"\n'
        f'if [ "$n" -gt 2 ]; then echo "Job limit reached" >&2; exit 1; fi; echo "{answer}"',
        f'for n in 1 2 77; do echo "{listed}"; done; echo >> listings',
        'echo "$@" >> cancelled',
    ]
    for name, body in zip(commands.split(), programs, strict=True):
        (tmp_path / name).write_text(f"#!/bin/sh\ncd {shlex.quote(str(tmp_path))}\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    made, news = script(kind, "cores=1", workers=3), []
    jobs = Jobs(made, lambda name, log: text(made, log), tmp_path, news.append)

    jobs.start()
    try:
        wait_for((tmp_path / "listings").exists)
        assert jobs.state().endswith("jobs: 2 queued, 0 running.")
    finally:
        jobs.close()

    assert len(news) == 1 and "Job limit reached\nThe work goes on with 2 of 3." in news[0]
    assert (tmp_path / "cancelled").read_text() == f"{cancelled}\n"


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("partition=cpu", "Did you mean queue?"),
        ("security=false", "has no option 'security'"),
        ("cores=two", "whole number"),
        ("memory=16", "with its unit"),
    ],
)
def test_a_bad_option_is_explained(option, words):
    with pytest.raises(InputError, match=words):
        parse("slurm", [option])


def test_flags_add_to_the_options_in_a_job_file(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "fasta: genome.fa\ncluster: slurm\ncluster_option:\n  queue: cpu\n  walltime: 04:00:00\n"
        "  job_script_prologue: [module load python, umask 027]\n"
    )
    config = configured(BuildConfig, tmp_path / "job.yaml", {"cluster_option": ["queue=short"]})
    assert parse("slurm", config.cluster_option) == {
        "queue": "short",
        "walltime": "04:00:00",
        "job_script_prologue": ["module load python", "umask 027"],
    }
    with pytest.raises(InputError, match="not KEY=VALUE on one line"):
        config.changed(cluster_option={"queue": "cpu\nrm x"})


@pytest.mark.parametrize("kind", ["slurm", "lsf", "sge", "pbs"])
@pytest.mark.parametrize(
    "name",
    ["queue", "project", "walltime", "shebang", "interface", "python", "job_extra_directives"],
)
def test_no_value_starts_a_line_of_the_script(kind, name):
    with pytest.raises(InputError, match=f"--cluster-option {name} cannot be"):
        script(kind, f"{name}=#!a\necho b")
    with (
        dask.config.set({f"jobqueue.{kind}.{name}": "#!a\necho b"}),
        pytest.raises(InputError, match=f"setting {name} cannot be"),
    ):
        script(kind)


@pytest.mark.parametrize("option", ["queue=cpu --qos=high", 'project=a"b', "job_name=$(id)"])
def test_a_value_in_a_directive_is_one_word(option):
    with pytest.raises(InputError, match="one word"):
        script("lsf", option)


@pytest.mark.parametrize("folder", ["scratch/${USER}/logs", "$SCRATCH/logs", "~/logs"])
def test_a_sites_folder_for_logs_may_have_variables(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # dask-jobqueue makes the folder
    with dask.config.set({"jobqueue.slurm.log-directory": folder}):
        lines = text(script("slurm")).splitlines()
    assert {line.split()[0] for line in lines if folder in line} == {"#SBATCH"}
    with (
        dask.config.set({"jobqueue.slurm.log-directory": f"{folder} --qos=high"}),
        pytest.raises(InputError, match="one word"),
    ):
        script("slurm")


def test_a_path_with_a_line_break_is_refused():
    with pytest.raises(InputError, match="line break"):
        text(script("sge"), log="/shared/a\n#$ -q other")


def test_the_workers_arguments_are_quoted_and_a_sites_variables_are_kept():
    with dask.config.set({"jobqueue.slurm.local-directory": "$TMPDIR/my dask; ls"}):
        last = text(script("slurm", "worker_extra_args=--resources 'A=1 B=2' ; ls")).rstrip()
    assert """--local-directory "$TMPDIR"'/my dask; ls' """ in last
    assert last.endswith("--resources 'A=1 B=2' ';' ls")


def test_loading_dask_jobqueue_works_in_a_thread_and_leaves_ctrl_c_alone():
    code = """
import importlib, signal
from concurrent.futures import ThreadPoolExecutor

before = signal.getsignal(signal.SIGINT), signal.signal
ThreadPoolExecutor().submit(importlib.import_module, "genobeam.pipeline.runners.batch").result()
assert (signal.getsignal(signal.SIGINT), signal.signal) == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)
