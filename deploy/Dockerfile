# A Beam worker with genobeam installed. Not built or tested. In the checkout:
#   docker build -f deploy/Dockerfile -t IMAGE .
# Python's and Beam's versions must be those of the machine that submits the job.
ARG BEAM=2.78.0
FROM apache/beam_python3.11_sdk:${BEAM} AS beam

FROM python:3.11-slim
ARG BEAM
COPY --from=beam /opt/apache/beam /opt/apache/beam
COPY setup.py requirements-light.txt pyproject.toml README.md LICENSE /source/
COPY genobeam /source/genobeam
COPY pipeline /source/pipeline
COPY transforms /source/transforms
COPY configs /source/configs
RUN pip install --no-cache-dir "/source[aws,gcp,vcf]" "apache-beam==${BEAM}" && rm -r /source
ENV GENOBEAM_CACHE=/tmp/genobeam RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1
ENTRYPOINT ["/opt/apache/beam/boot"]
