# Needs NVIDIA driver 580 or newer, and the NVIDIA Container Toolkit. CUDA 13 comes from wheels.
# docker build -f docker/cuda.Dockerfile -t specdec:cuda .
# docker run --gpus all -e SPECDEC_API_KEY -p 127.0.0.1:8000:8000 -v "$PWD/models/smollm2:/bundle:ro" specdec:cuda
ARG BASE=python:3.12-slim-bookworm
FROM $BASE AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY kernels kernels
COPY runtime runtime
COPY export export
RUN python -m venv /opt/specdec && /opt/specdec/bin/pip install --no-cache-dir ".[gpu,serve,json,images]"

FROM $BASE
COPY --from=build /opt/specdec /opt/specdec
RUN useradd --uid 10001 --no-create-home specdec && install --directory --owner specdec /cache
# The user has no home folder, so all that is written goes to /cache.
ENV PATH=/opt/specdec/bin:$PATH SPECDEC_CACHE_DIR=/cache HF_HOME=/cache/huggingface \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility NVIDIA_REQUIRE_CUDA="cuda>=13.0"
USER 10001
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=2m \
    CMD ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/ready', timeout=5)"]
ENTRYPOINT ["specdec"]
CMD ["serve", "/bundle", "--provider", "cuda", "--host", "0.0.0.0"]
