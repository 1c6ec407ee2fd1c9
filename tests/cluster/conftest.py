import uuid

import fsspec.config
import pytest
from cluster import rig, servers
from cluster.relay import Relay

from genobeam.demo import simulate
from genobeam.pipeline.cli.main import main


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skip_fails((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skip_fails((yield))


def _skip_fails(report):
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"A cluster test was skipped: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def relays():
    """Points this process and its children at MinIO and the GCS emulator, and at nothing else."""
    with (
        servers.s3_server() as s3,
        servers.gcs_server() as gcs,
        pytest.MonkeyPatch.context() as patch,
    ):
        found = {"s3": Relay(s3), "gs": Relay(gcs)}
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
            patch.delenv(name, raising=False)
        ports = [relay.server_port for relay in found.values()]
        for name, value in servers.client_environment(*ports).items():
            patch.setenv(name, value)
        fsspec.config.set_conf_env(fsspec.config.conf)  # it read the environment at import
        yield found


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """Every hundredth row of the demo, with its three tracks, in a few shards."""
    folder, files = tmp_path_factory.mktemp("inputs"), simulate()
    files["regions.bed"] = b"".join(files["regions.bed"].splitlines(keepends=True)[::100])
    files["job.yaml"] += b"records_per_shard: 8\n"
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture(scope="session")
def new_place(relays, inputs):
    uploaded = set()

    def make(scheme):
        bucket = f"{scheme}://{servers.BUCKET}"
        place = rig.Place(f"{bucket}/{uuid.uuid4().hex[:8]}", f"{bucket}/inputs", relays[scheme])
        if scheme not in uploaded:
            uploaded.add(scheme)
            for path in inputs.iterdir():
                place.fs.pipe_file(f"{place.inputs}/{path.name}", path.read_bytes())
        return place

    return make


@pytest.fixture(params=["s3", "gs"])
def place(request, new_place):
    return new_place(request.param)


@pytest.fixture
def s3(new_place):
    return new_place("s3")


@pytest.fixture
def gs(new_place):
    return new_place("gs")


@pytest.fixture(scope="session")
def local(inputs, tmp_path_factory):
    """The same job, run and stored on this machine."""
    out = tmp_path_factory.mktemp("local") / "out"
    words = ["build", str(inputs / "job.yaml"), "--out", str(out)]
    assert main([*words, "--workers", "1"]) == 0
    return out


@pytest.fixture(scope="session")
def expected(local):
    return rig.local_files(local)
