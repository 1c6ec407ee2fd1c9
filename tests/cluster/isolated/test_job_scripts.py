"""Batch schedulers, by the scripts that they are sent. Their commands here are stand-ins."""

import re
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
from genobeam.pipeline.runners.batch import Jobs
from genobeam.pipeline.runners.batch_options import ClusterOptions
from genobeam.pipeline.runners.batch_script import JobScript

ADDRESS = "tls://127.0.0.1:8786"
SITE = ["queue=cpu", "walltime=04:00"]


def script(kind, *options, workers=16, record_bytes=1000):
    source = SimpleNamespace(needs_tensorflow=False)
    plan = SimpleNamespace(source=source, record_bytes=np.array([record_bytes]))
    return JobScript(ClusterOptions(kind, options), plan, workers)


def text(made, log="/shared/log", keys=("/shared/certificate", "/shared/key")):
    return made.text(ADDRESS, "job0", keys, str(log))


def directives_of(made):
    return re.findall(r"(?m)^#(?:SBATCH|BSUB|PBS|\$) (.*)", text(made))


def settings(kind, **values):
    """Stands for a jobqueue.yaml."""
    return dask.config.set({f"jobqueue.{kind}.{name}": value for name, value in values.items()})


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts shell scripts on the PATH, which run in `tmp_path`."""

    def make(**bodies):
        for name, body in bodies.items():
            (tmp_path / name).write_text(f"#!/bin/sh\ncd {shlex.quote(str(tmp_path))}\n{body}\n")
            (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    return make


def kept_for_a_listing(made, folder):
    """Runs jobs until the queue has been listed. Returns their last state, and the news."""
    news = []
    jobs = Jobs(made, lambda name, log: text(made, log), folder, news.append)
    jobs.start()
    try:
        wait_for((folder / "listings").exists)
    finally:
        jobs.close()
    return jobs.state(), news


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
            "-N genobeam; -q cpu; -l mem_free=2048M; -l h_rt=04:00; -cwd; -j y; -o /dev/null; "
            "-S /bin/bash",
        ),
        (
            "pbs",
            2,
            "-N genobeam; -q cpu; -l select=1:ncpus=8:mem=16GB; -l walltime=04:00; "
            "-o /dev/null; -j oe; -S /bin/bash",
        ),
    ],
)
def test_sixteen_workers_are_asked_for(kind, jobs, directives):
    made = script(kind, *SITE)
    assert (made.jobs, directives_of(made)) == (jobs, directives.split("; "))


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
    kind, commands, answer, listed, cancelled, tmp_path, stand_in
):
    programs = [
        f'cat >> scripts; n=$(grep -c "^#!" scripts); echo "Down on the 24th"\n'
        f'if [ "$n" -gt 2 ]; then echo "Job limit reached" >&2; exit 1; fi; echo "{answer}"',
        f'for n in 1 2 77; do echo "{listed}"; done; echo >> listings',
        'echo "$@" >> cancelled',
    ]
    stand_in(**dict(zip(commands.split(), programs, strict=True)))

    state, news = kept_for_a_listing(script(kind, "cores=1", workers=3), tmp_path)

    assert state.endswith("jobs: 2 queued, 0 running.")
    assert len(news) == 1 and "Job limit reached\nThe work goes on with 2 of 3." in news[0]
    assert (tmp_path / "cancelled").read_text() == f"{cancelled}\n"


def test_slurms_jobs_are_followed_and_cancelled_on_the_clusters_that_took_them(tmp_path, stand_in):
    """Each cluster has its own job 7, and the default one has none."""
    stand_in(
        sbatch='cat >> scripts; echo "Submitted batch job 7 on cluster c$(grep -c "^#!" scripts)"',
        squeue='case "$*" in *--clusters=c[12]) echo CLUSTER: c; echo 7;; esac; echo >> listings',
        scancel='echo "$@" >> cancelled',
    )
    made = script("slurm", "cores=1", "job_extra_directives=--clusters=c1,c2", workers=2)
    assert kept_for_a_listing(made, tmp_path) == ("Slurm jobs: 2 queued, 0 running.", [])
    assert (tmp_path / "cancelled").read_text() == "--clusters=c1 7\n--clusters=c2 7\n"


@pytest.mark.parametrize("option", ["queue=cpu@far", "job_extra_directives=-q @far"])
def test_pbs_jobs_are_followed_on_the_server_of_their_queue(option, tmp_path, stand_in):
    stand_in(
        qsub="echo 7.far",
        qstat='case "$*" in *" @far") echo 7.far ann;; esac; echo >> listings',
        qdel='echo "$@" >> cancelled',
    )
    kept_for_a_listing(script("pbs", option, workers=1), tmp_path)
    assert (tmp_path / "cancelled").read_text() == "7.far\n"


def test_lsfs_commands_do_not_get_variables_that_hide_a_jobs_id(tmp_path, stand_in, monkeypatch):
    for name in ("BSUB_QUIET", "LSB_BJOBS_FORMAT", "LSB_DEFAULTQUEUE"):
        monkeypatch.setenv(name, "stat")
    stand_in(
        bsub='[ "$LSB_DEFAULTQUEUE" ] && [ -z "$BSUB_QUIET" ] && echo "Job <7> is submitted"',
        bjobs='echo "${LSB_BJOBS_FORMAT:-7}"; echo >> listings',
        bkill='echo "$@" >> cancelled',
    )
    kept_for_a_listing(script("lsf", workers=1), tmp_path)
    assert (tmp_path / "cancelled").read_text() == "7\n"


@pytest.mark.parametrize("options", [["cores=8", "memory=16GiB"], []])
def test_sge_is_asked_for_the_memory_of_one_slot(options):
    made = script("sge", "job_extra_directives=-pe smp 8", *options)
    assert (made.jobs, made.cores) == (2, 8) and "-l mem_free=2048M" in directives_of(made)


@pytest.mark.parametrize("kind", ["sge", "pbs"])
@pytest.mark.parametrize(
    ("option", "shell"),
    [
        ("shebang=#!/usr/bin/zsh -l", "/usr/bin/zsh"),
        ("shebang=#!/usr/bin/env sh", "/bin/sh"),
        ("job_extra_directives=-S /opt/bash", "/opt/bash"),
    ],
)
def test_the_users_shell_is_named_once(kind, option, shell):
    named = [line for line in directives_of(script(kind, option)) if line.startswith("-S")]
    assert named == [f"-S {shell}"]


def test_a_sites_settings_apply_under_old_names_too_and_flags_come_first():
    site = {"cores": 32, "memory": "200GB", "name": "ours", "queue": "long", "project": "lab"}
    old = {"job-extra": ["--qos=low"], "env-extra": ["module load a"], "extra": ["--lifetime 1h"]}
    with settings("slurm", **site, **old, **{"header-skip": ["-n 1"], "death-timeout": 900}):
        made = script("slurm", "queue=cpu", workers=64)
    assert made.jobs == 2
    assert directives_of(made) == [
        *("-J ours", "-p cpu", "-A lab", "--cpus-per-task=32", "--mem=187G", "-t 00:30:00"),
        *("-o /dev/null", "--qos=low"),
    ]
    *_, prologue, command = text(made).strip().splitlines()
    assert prologue == "module load a" and command.endswith("--lifetime 1h")
    assert "--nthreads 1 " in command and "--nworkers 32 --nanny --death-timeout 900" in command


def test_a_section_of_the_users_own_needs_only_the_keys_that_it_changes():
    with settings("mine", queue="short"), settings("slurm", account="other"):
        found = directives_of(script("slurm", "config_name=mine"))
    assert "-p short" in found and "-A other" not in found


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("slurm", ["partition=cpu"], "Did you mean queue?"),
        ("slurm", ["job_extra=--qos=low"], "Did you mean job_extra_directives?"),
        ("slurm", ["security=false"], "has no option 'security'"),
        ("slurm", ["config_name=none"], "has no section 'none'"),
        ("slurm", ["account=a", "project=b"], "given twice"),
        ("slurm", ["memory=32GB", "job_mem=1G"], "no effect beside --cluster-option job_mem"),
        ("pbs", ["memory=32GB", "resource_spec=select=1"], "no effect beside"),
        ("slurm", ["cores=8", "memory=2GB"], "for a whole job"),
        ("lsf", ["mem=4000"], "4,000 bytes are too few"),
        ("slurm", ["cores=2", "processes=4"], "more than the cores"),
        ("sge", ["cores=8"], "-pe smp 8"),
        ("sge", ["cores=8", "job_extra_directives=-pe smp 4-8"], "-pe smp 8"),
    ],
)
def test_bad_options_are_explained(kind, options, words):
    with pytest.raises(InputError, match=words):
        ClusterOptions(kind, options)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("slurm", "cores", "two"),
        ("slurm", "memory", "16"),
        ("slurm", "memory", "GB"),
        ("slurm", "walltime", "4h"),
        ("lsf", "walltime", "04:00:00"),
        ("lsf", "lsf_units", "bytes"),
        ("slurm", "shebang", "#!/bin/tcsh"),
        ("sge", "job_extra_directives", "-S /bin/csh"),
        ("slurm", "job_extra_directives", "qos=low"),
        ("slurm", "job_extra_directives", "--qos=low --array=1-4"),
        ("slurm", "job_extra_directives", "--parsable"),
        ("lsf", "job_extra_directives", "-K"),
        ("sge", "job_extra_directives", "-sync y"),
        ("pbs", "job_extra_directives", "-W block=true"),
        ("slurm", "worker_extra_args", "--name=mine"),
        ("slurm", "scheduler_options", {"protocol": "tcp"}),
        ("slurm", "scheduler_options", {"prot": 8786}),
        ("slurm", "scheduler_options", "8786"),
    ],
)
def test_a_value_that_cannot_work_is_refused_as_a_flag_and_as_a_setting(kind, name, value):
    with pytest.raises(InputError, match=f"--cluster-option {name} cannot be"):
        ClusterOptions(kind, [f"{name}={value}"])
    with settings(kind, **{name: value}), pytest.raises(InputError, match=f"{name} cannot be"):
        ClusterOptions(kind, [])


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"walltme": "01:00:00"}, "Did you mean walltime?"),
        ({"worker-command": "dask_cuda.cli"}, "set it to null"),
        ({"walltime": 43200}, "in quotes"),
        ({"job-extra": ["-N 1"], "job-extra-directives": ["-N 2"]}, "older name"),
        ({"log-directory": "$NO_SUCH_VARIABLE/logs"}, "not set on this machine"),
    ],
)
def test_a_setting_that_would_be_ignored_or_misread_is_refused(values, words):
    with settings("slurm", **values), pytest.raises(InputError, match=words):
        ClusterOptions("slurm", [])


def test_directives_that_resemble_refused_ones_pass():
    fine = ["--wait-all-nodes=1", "-A lab", "--mail-user=a-W@lab", "--account=a"]
    made = script("slurm", *(f"job_extra_directives={each}" for each in fine))
    assert directives_of(made)[-4:] == fine


def test_flags_add_to_the_options_in_a_job_file(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "fasta: genome.fa\ncluster: slurm\ncluster_option:\n  queue: cpu\n  walltime: 04:00:00\n"
        "  job_script_prologue: [module load python, umask 027]\n"
    )
    config = configured(BuildConfig, tmp_path / "job.yaml", {"cluster_option": ["queue=short"]})
    assert ClusterOptions("slurm", config.cluster_option).given == {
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
    told = "(project|account)" if name == "project" else name
    with pytest.raises(InputError, match=f"--cluster-option {told} cannot be"):
        script(kind, f"{name}=#!a\necho b")
    with (
        dask.config.set({f"jobqueue.{kind}.{name}": "#!a\necho b"}),
        pytest.raises(InputError, match=f"setting {told} cannot be"),
    ):
        script(kind)


@pytest.mark.parametrize("option", ["queue=cpu --qos=high", 'project=a"b', "job_name=$(id)"])
def test_a_value_in_a_directive_is_one_word(option):
    with pytest.raises(InputError, match="one word"):
        script("lsf", option)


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
