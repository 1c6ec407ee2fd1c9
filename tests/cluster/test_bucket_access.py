"""Buckets whose reader pays, and public ones. Each refusal's own advice must then work."""

import json
import os
import re
import shlex
import subprocess

from cluster import relay, servers
from helpers import COMMAND

NO_PROJECT = "Bucket is a requester pays bucket but no user project provided."


class RequesterPays(relay._Handler):
    """Refuses a request that names no payer, as each store does, and passes on the others."""

    def relay(self):
        if "userProject=" in self.path or self.headers["x-amz-request-payer"] == "requester":
            super().relay()
        elif "/storage/v1/" in self.path:
            body = json.dumps({"error": {"code": 400, "message": NO_PROJECT}}).encode()
            self.send_response(400)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)
        else:
            self.send_error(403)

    do_GET = do_HEAD = relay


def refused_until_advice_is_taken(words, environment):
    """Returns the refusal's code."""

    def run(more):
        done = subprocess.run(
            [*COMMAND, *words, "--json"], env=environment | more, capture_output=True, text=True
        )
        return done.returncode, json.loads(done.stdout)

    status, failure = run({})
    assert status == 2, failure
    [advice] = shlex.split(re.search(r"FSSPEC_\w+='.*'", failure["error"])[0])
    status, result = run(dict([advice.split("=", 1)]))
    assert status == 0, result
    return failure["code"]


def test_a_requester_pays_bucket_is_read_once_a_payer_is_named(place, local):
    place.fs.put(f"{local}/", place.out, recursive=True)
    with relay.Relay(place.relay.upstream) as paid:
        paid.RequestHandlerClass = RequesterPays
        environment = os.environ | servers.client_environment(paid.server_port, paid.server_port)
        code = refused_until_advice_is_taken(["inspect", place.out], environment)
        paid.shutdown()
    assert code == ("requester-pays" if place.url.startswith("gs") else "bad-input")


def test_a_public_bucket_is_read_without_credentials(s3, fasta, tmp_path):
    everyone = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    everyone["Resource"] = ["arn:aws:s3:::open-data", "arn:aws:s3:::open-data/*"]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [everyone]})
    s3.fs.mkdir("open-data")
    s3.fs.call_s3("put_bucket_policy", Bucket="open-data", Policy=policy)
    s3.fs.put_file(str(fasta), "open-data/genome.fa")
    kept = ("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION", "AWS_EC2_METADATA_DISABLED")
    environment = {k: v for k, v in os.environ.items() if k in kept or not k.startswith("AWS_")}
    words = ["plan", "--fasta", "s3://open-data/genome.fa", "--length", "100"]
    code = refused_until_advice_is_taken(words, environment | {"HOME": str(tmp_path)})
    assert code == "no-credentials"
