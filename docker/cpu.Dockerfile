# docker build -f docker/cpu.Dockerfile -t specdec:cpu .
# docker run -e SPECDEC_API_KEY -p 127.0.0.1:8000:8000 -v "$PWD/models/smollm2:/bundle:ro" specdec:cpu
ARG BASE=python:3.12-slim-bookworm
FROM $BASE AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY kernels kernels
COPY runtime runtime
COPY export export
RUN python -m venv /opt/specdec && /opt/specdec/bin/pip install --no-cache-dir ".[cpu,serve,json,images]"
# pip installs without the CPU kernel if that does not compile. An image must not lack it unnoticed.
RUN /opt/specdec/bin/python -c "from specdec.backend.kernels import library_path; library_path()"

FROM $BASE
COPY --from=build /opt/specdec /opt/specdec
RUN useradd --uid 10001 --no-create-home specdec && install --directory --owner specdec /cache
# The user has no home folder, so all that is written goes to /cache.
ENV PATH=/opt/specdec/bin:$PATH SPECDEC_CACHE_DIR=/cache HF_HOME=/cache/huggingface
USER 10001
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=2m \
    CMD ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/ready', timeout=5)"]
ENTRYPOINT ["specdec"]
CMD ["serve", "/bundle", "--provider", "cpu", "--host", "0.0.0.0"]
