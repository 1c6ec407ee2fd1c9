"""What is refused before a cluster is contacted. tests/cluster runs jobs."""

from contextlib import nullcontext

import pytest
from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions
from apache_beam.transforms.environments import DockerEnvironment

from genobeam import imports
from genobeam.errors import InputError
from genobeam.options.build import BuildConfig
from genobeam.options.job_file import configured
from genobeam.pipeline.runners import choose

FLINK = ["--runner=FlinkRunner", "--flink_master=127.0.0.1:1"]
PORTABLE = ["--runner=PortableRunner", "--job_endpoint=127.0.0.1:1"]
DATAFLOW = ["--runner=DataflowRunner", "--project=p", "--region=r", "--temp_location=gs://b/t"]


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
        (["--runner=DataflowRunner", "--dry_run=false"], "can only be true"),
        ([*FLINK, "--checkpointing_interval=1000"], "never ends the job"),
        ([*DATAFLOW, "--streaming"], "This is a batch job"),
        ([*FLINK, "--num_workers=4"], "is for DataflowRunner"),
        ([*DATAFLOW, "--parallelism=4"], "is for FlinkRunner"),
        ([*DATAFLOW, "--environment_config=hunter2"], "has no effect on DataflowRunner"),
        ([*FLINK, "--environment_type=EXTERNAL", "--sdk_container_image=i"], "EXTERNAL workers"),
        (
            ["--runner=FlinkRunner", "--flink_master=f.invalid", "--environment_type=LOOPBACK"],
            "cannot reach",
        ),
        ([*DATAFLOW, "--num_workers=9", "--max_num_workers=8"], "at most --max_num_workers"),
        ([*DATAFLOW, "--machine_type=a2-highgpu-1g"], "Give --num_workers"),
        ([*DATAFLOW, "--machine_type=g2-standard-4"], "Give --num_workers"),
        ([*DATAFLOW, "--machine_type=ct5lp-hightpu-4t"], "Give --num_workers"),
        (
            [*DATAFLOW, "--dataflow_service_options=worker_accelerator=type:t4"],
            "Give --num_workers",
        ),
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


@pytest.fixture
def no_extra_needed(monkeypatch):
    monkeypatch.setattr(imports, "require", lambda *what: None)


@pytest.mark.parametrize(
    ("flags", "facts", "started", "most"),
    [
        ([], {}, 8, 8),
        ([], {"tasks": 5}, 2, 8),
        (["--machine_type=n2d-highmem-16"], {}, 2, 2),
        (["--machine_type=c3-standard-8-lssd"], {"workers": 20}, 3, 3),
        (["--machine_type=custom-16-65536"], {}, 2, 2),
        (["--machine_type=a2-highgpu-1g", "--num_workers=2"], {}, 2, 2),
        (["--max_num_workers=50"], {"workers": 8}, 2, 50),
        (["--max_num_workers=3"], {"workers": 128}, 3, 3),
        (["--autoscaling_algorithm=THROUGHPUT_BASED"], {}, 8, 8),
        (["--dataflow_service_options=enable_prime", "--num_workers=3"], {}, 3, 3),
    ],
)
def test_dataflows_pool_has_the_limit_that_is_told(no_extra_needed, flags, facts, started, most):
    sent = options([*DATAFLOW, *flags], **facts).get_all_options()
    assert sent["num_workers"] == started
    assert sent["max_num_workers"] == most or sent["autoscaling_algorithm"] == "NONE"
    cluster = runner([*DATAFLOW, *flags], workers=facts.get("workers"))
    cluster.check_paths([])
    assert f"at most {most} " in cluster.notice


@pytest.mark.parametrize(("kind", "count"), [("DOCKER", 1), ("EXTERNAL", 0), ("PROCESS", 0)])
def test_only_workers_that_share_a_cache_are_started_for_each_core(kind, count):
    sent = options([*FLINK, f"--environment_type={kind}"]).get_all_options()
    assert int(sent["sdk_worker_parallelism"]) == count


@pytest.mark.parametrize(
    ("flags", "refusal"),
    [
        (FLINK, "would be deleted"),
        ([*FLINK, "--sdk_container_image=apache/beam_python3.11_sdk:2.78.0"], "would be deleted"),
        ([*FLINK, "--sdk_container_image=mine", "--extra_package=a.whl"], "would be deleted"),
        (["--runner=PrismRunner", "--environment_type=EXTERNAL"], "would end with the command"),
        (["--runner=FlinkRunner", "--environment_type=DOCKER"], "would end with the command"),
        ([*FLINK, "--sdk_container_image=mine"], None),
        ([*FLINK, "--artifacts_dir=/shared"], None),
        ([*FLINK, "--flink_submit_uber_jar"], None),
    ],
)
def test_only_a_job_that_can_outlive_the_command_is_left(flags, refusal):
    assert runner(flags).on_cluster
    with pytest.raises(InputError, match=refusal) if refusal else nullcontext():
        runner(flags, wait=False)


JOB = """
fasta: s3://b/x.fa
runner: DataflowRunner
runner_option:
  project: p
  region: r
  temp-location: gs://b/t
  worker_machine_type: n2-standard-8
  labels: [a=1, b=2]
  use_public_ips: false
  no_auth: false
"""


def from_file(folder, flags=(), text=JOB, **overrides):
    (folder / "job.yaml").write_text(text)
    return choose(configured(BuildConfig, folder / "job.yaml", overrides), flags)


def test_a_job_file_holds_the_runner_and_flags_override_it(no_extra_needed, tmp_path):
    def sent(*flags, **overrides):
        found = PipelineOptions(from_file(tmp_path, flags, **overrides)._flags).get_all_options()
        names = ("region", "machine_type", "labels", "use_public_ips", "no_auth")
        return [found[name] for name in names]

    assert sent() == ["r", "n2-standard-8", ["a=1", "b=2"], False, False]
    flags = ["--runner=dataflow", "--machine_type", "e2-standard-2", "--label=c=3"]
    assert sent(*flags, "--use_public_ips") == ["r", "e2-standard-2", ["c=3"], True, False]
    assert sent(runner_option={"region": "s", "no_auth": True})[::4] == ["s", True]


def test_another_runner_takes_the_place_of_the_files_with_all_its_options(tmp_path):
    assert not from_file(tmp_path, ["--runner=DirectRunner"]).on_cluster
    assert from_file(tmp_path, FLINK)._flags == FLINK
    assert configured(BuildConfig, tmp_path / "job.yaml", {"cluster": "slurm"}).runner is None


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (JOB + "  s3_secret_access_key: hunter2", "runner_option: --s3_secret_access_key has no"),
        (JOB + "  regoin: hunter2", "Did you mean --region?"),
        (JOB + "  enable_hot_key_logging: hunter2", "takes true or false"),
        (JOB + "  network: [hunter2, b]", "given twice"),
        (JOB + "network: hunter2", "go under runner_option"),
        (JOB + "cluster: slurm", "does not go with"),
        (JOB.replace("runner: DataflowRunner", ""), "no effect without runner"),
        ("runner_option: [gbek=hunter2]", "line 1: runner_option: it takes a mapping"),
        (JOB + "  s3_session_token=hunter2: x", "it takes a mapping"),
    ],
    ids=range(9),
)
def test_a_fault_among_a_files_runner_options_is_told_without_its_value(cli, tmp_path, text, told):
    (tmp_path / "job.yaml").write_text(text)
    result = cli("plan", tmp_path / "job.yaml", "--verbose")
    assert result.status == 2 and told in result.err
    assert "hunter2" not in result.out + result.err


def test_the_runner_is_in_no_fingerprint_and_no_file(cli, fasta, out, tmp_path):
    job = f"fasta: {fasta}\nlength: 100\nout: {out}\n"
    (tmp_path / "plain.yaml").write_text(job)
    job += "runner: DirectRunner\nrunner_option: {job_name: hunter2}\n"
    (tmp_path / "job.yaml").write_text(job)
    result = cli("build", tmp_path / "job.yaml", "--json", "--verbose")
    assert result.json["status"] == "built" and "hunter2" not in result.out + result.err
    assert not [f for f in out.rglob("*") if f.is_file() and b"hunter2" in f.read_bytes()]
    assert cli("build", tmp_path / "plain.yaml", "--json").json["status"] == "unchanged"
