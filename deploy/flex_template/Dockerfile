# The launcher: the worker image, with Google's launcher as its entry point. Not built or tested.
#   docker build --build-arg WORKER_IMAGE=IMAGE -t LAUNCHER_IMAGE deploy/flex_template
ARG WORKER_IMAGE
FROM gcr.io/dataflow-templates-base/python311-template-launcher-base AS launcher

FROM ${WORKER_IMAGE}
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/
COPY launch.py /template/launch.py
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/template/launch.py
ENTRYPOINT ["/opt/google/dataflow/python_template_launcher"]
