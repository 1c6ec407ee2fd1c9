"""What is refused before a cluster is contacted. tests/cluster runs jobs."""

import pytest

from genobeam.commands.build.config import BuildConfig
from genobeam.errors import InputError
from genobeam.pipeline.runners.choice import choose

FLINK = ["--runner=FlinkRunner", "--flink_master=127.0.0.1:1"]
PORTABLE = ["--runner=PortableRunner", "--job_endpoint=127.0.0.1:1"]


def runner(flags, **options):
    return choose(BuildConfig(**{"fasta": "s3://b/x.fa", "out": "s3://b/out"} | options), flags)


@pytest.mark.parametrize("role", ["out", "scratch", "fasta"])
def test_a_local_path_on_a_cluster_is_refused_unless_it_is_declared_shared(role):
    inputs = ["/data/here" if role == "fasta" else "s3://b/x.fa"]
    with pytest.raises(InputError, match=r"files: /data/here\. .* --shared-paths"):
        runner(FLINK, **{role: "/data/here"}).check_paths(inputs)
    runner(FLINK, shared_paths=True, **{role: "/data/here"}).check_paths(inputs)


@pytest.mark.parametrize(
    ("flags", "on_cluster"),
    [
        (["--runner=FlinkRunner"], False),
        (["--runner=FlinkRunner", "--environment_type=PROCESS"], False),
        (["--runner=FlinkRunner", "--environment_type=DOCKER"], True),
        ([*FLINK, "--environment_type=LOOPBACK"], False),
        ([*FLINK, "--environment_type=PROCESS"], True),
        ([*PORTABLE, "--environment_type=LOOPBACK"], False),
        (PORTABLE, True),
    ],
)
def test_workers_that_end_with_the_command_are_not_a_cluster(flags, on_cluster):
    assert runner(flags).on_cluster is on_cluster
    if not on_cluster:
        runner(flags, out="/data/here").check_paths(["/data/x.fa"])
        with pytest.raises(InputError, match="--no-wait needs a cluster"):
            runner(flags, wait=False)


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (["--s3_secret_access_key=hunter2"], "Set AWS_SECRET_ACCESS_KEY"),
        ([*FLINK, "--s3_session_token", "hunter2"], "Set AWS_SESSION_TOKEN"),
        (["--s3_endpoint_url=http://me:hunter2@127.0.0.1:1"], "Set AWS_ENDPOINT_URL"),
        (["--azure_connection_string=hunter2"], "has no effect"),
        (["--s3_secret_acess_key=hunter2"], "Neither genobeam nor Beam"),
        (["--runner=FlinckRunner"], "Did you mean FlinkRunner?"),
        (["--runner=PortableRunner"], "needs --job_endpoint"),
        (["--dry_run=true"], "genobeam plan"),
        (["--runner=DataflowRunner", "--dry_run="], "Write --dry_run=true"),
    ],
)
def test_a_flag_that_would_mislead_is_refused_without_its_value(cli, tmp_path, flags, told):
    result = cli("plan", "--fasta", tmp_path / "x.fa", "--verbose", *flags)
    assert result.status == 2 and told in result.err
    assert "hunter2" not in result.out + result.err
