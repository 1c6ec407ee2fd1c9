"""Boot one Beam worker for the PROCESS environment, from the packages already installed."""

import argparse
import os

import grpc
from apache_beam.portability.api import beam_provision_api_pb2, beam_provision_api_pb2_grpc
from apache_beam.runners.worker import sdk_worker_main
from google.protobuf import json_format


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", help="unused; shows in `ps` which cluster owns the worker")
    parser.add_argument("--id", required=True, type=lambda text: text.strip("'"))  # Prism quotes it
    parser.add_argument("--provision_endpoint", required=True)
    parser.add_argument("--control_endpoint")
    parser.add_argument("--logging_endpoint")
    args, _ = parser.parse_known_args()

    with grpc.insecure_channel(args.provision_endpoint) as channel:
        service = beam_provision_api_pb2_grpc.ProvisionServiceStub(channel)
        request = beam_provision_api_pb2.GetProvisionInfoRequest()
        info = service.GetProvisionInfo(request, metadata=[("worker_id", args.id)]).info
    control = info.control_endpoint.url or args.control_endpoint
    logging = info.logging_endpoint.url or args.logging_endpoint
    os.environ.update(
        WORKER_ID=args.id,
        PIPELINE_OPTIONS=json_format.MessageToJson(info.pipeline_options),
        RUNNER_CAPABILITIES=" ".join(info.runner_capabilities),
        CONTROL_API_SERVICE_DESCRIPTOR=f'url: "{control}"',
        LOGGING_API_SERVICE_DESCRIPTOR=f'url: "{logging}"',
    )
    sdk_worker_main.main([])


if __name__ == "__main__":
    main()
