"""What is refused before a cluster is contacted. tests/cluster runs jobs."""

import pytest
from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions
from apache_beam.transforms.environments import DockerEnvironment

from genobeam.errors import InputError
from genobeam.options.build import BuildConfig
from genobeam.pipeline.runners import choose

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
        (["--flink_mastr=hunter2"], "Did you mean --flink_master?"),
        (["--direct_runner_bundle_repeat=x"], "invalid int value"),
        (["--worker_machine_type=hunter2"], "Add --runner DataflowRunner"),
        (["--dask_client_address=hunter2"], "without --runner DaskRunner"),
        ([*FLINK, "--flink_master", "hunter2"], "--flink_master is given twice"),
        (["--runner=FlinckRunner"], "Did you mean FlinkRunner?"),
        (["--runner=PortableRunner"], "needs --job_endpoint"),
        (["--dry_run=true"], "genobeam plan"),
        (["--runner=DataflowRunner", "--dry_run="], "Write --dry_run=true"),
        (["--aws_secret_access_key=hunter2"], "Set AWS_SECRET_ACCESS_KEY"),
        (["--project=hunter2", "--region=r"], "Add --runner DataflowRunner"),
        (["--flink_master", "hunter2:8081"], "Add --runner FlinkRunner"),
        (["--number_of_execution_retries=2"], "Add --runner FlinkRunner"),
        (["--runner=FlinkRunner", "--flink_master=flink.invalid:8081"], "--artifacts_dir"),
    ],
)
def test_a_flag_that_would_mislead_is_refused_without_its_value(cli, tmp_path, flags, told):
    result = cli("plan", "--fasta", tmp_path / "x.fa", "--verbose", *flags)
    assert result.status == 2 and told in result.err
    assert "hunter2" not in result.out + result.err


def test_direct_num_workers_stands_in_for_workers():
    assert runner(["--direct_num_workers=7"]).workers == 7
    assert runner(["--direct_num_workers=7"], workers=3).workers == 3
    for flag in ("--direct_num_workers=0", "--runner=DirectRunner"):
        assert runner([flag]).workers == runner([]).workers


def test_a_switch_takes_no_value_and_a_list_takes_several(cli, fasta, tmp_path):
    (tmp_path / "job.yaml").write_text(f"fasta: {fasta}\nlength: 100\n")
    flags = ["--experiments", "a", "--experiments=b", "--job_name=x", "--job_name", "x"]
    result = cli("plan", *flags, "--no_pipeline_type_check", tmp_path / "job.yaml")
    assert result.status == 0, result.err


def options(flags, tasks=100, slots=0, **settings):
    """What Beam makes of the flags of a submission."""
    return PipelineOptions([*runner(flags, **settings)._cluster.defaults(tasks, slots), *flags])


def test_flink_starts_the_image_that_was_named():
    flags = ["--runner=FlinkRunner", "--flink_master=flink.invalid", "--sdk_container_image=mine:1"]
    portable = options(flags).view_as(PortableOptions)
    assert DockerEnvironment.from_options(portable).container_image == "mine:1"


@pytest.mark.parametrize(
    ("flags", "facts", "parallelism"),
    [
        ([], {}, 32),
        ([], {"slots": 48}, 48),
        ([], {"slots": 48, "tasks": 5}, 5),
        ([], {"slots": 48, "workers": 7}, 7),
        (["--parallelism=9"], {"slots": 48, "tasks": 5}, 9),
    ],
)
def test_flink_is_always_given_a_parallelism(flags, facts, parallelism):
    assert options([*FLINK, *flags], **facts).get_all_options()["parallelism"] == parallelism


@pytest.mark.parametrize(
    ("flags", "retries"), [([], "3"), (["--number_of_execution_retries=0"], "0")]
)
def test_flags_that_only_the_job_server_knows_reach_it(flags, retries):
    sent = options([*FLINK, *flags, "--object_reuse"]).get_all_options(retain_unknown_options=True)
    assert (sent["number_of_execution_retries"], sent["object_reuse"]) == (retries, True)


@pytest.mark.parametrize(("kind", "is_told"), [("DOCKER", True), ("PROCESS", False)])
def test_a_notice_says_that_containers_lack_the_aws_variables(monkeypatch, kind, is_told):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "hunter2")
    cluster = runner([*FLINK, f"--environment_type={kind}"])
    cluster.check_paths([])
    assert ("AWS_ACCESS_KEY_ID" in str(cluster.notice)) is is_told
    assert "hunter2" not in str(cluster.notice)
