# A Beam worker with genobeam installed. Not built or tested. In the checkout:
#   python deploy/build_image.py IMAGE
# That fills in the arguments. They have no defaults, because a worker refuses every task unless its
# Python and Beam are those of the machine that submits the job.
ARG PYTHON
ARG BEAM
FROM apache/beam_python${PYTHON}_sdk:${BEAM} AS beam

FROM python:${PYTHON}-slim
ARG BEAM
ARG EXTRAS
ARG PINS
COPY --from=beam /opt/apache/beam /opt/apache/beam
COPY setup.py requirements-light.txt pyproject.toml README.md LICENSE /source/
COPY genobeam /source/genobeam
COPY pipeline /source/pipeline
COPY transforms /source/transforms
COPY configs /source/configs
RUN pip install --no-cache-dir "/source[${EXTRAS:?}]" "apache-beam==${BEAM}" ${PINS} && rm -r /source
ENV GENOBEAM_CACHE=/tmp/genobeam RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1
ENTRYPOINT ["/opt/apache/beam/boot"]
