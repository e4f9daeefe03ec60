# docker build --target server -t kernelpick-server .
# export KERNELPICK_TOKEN=$(openssl rand -hex 32) KERNELPICK_REPORT_TOKEN=$(openssl rand -hex 32)
# docker run -p 127.0.0.1:8470:8470 -e KERNELPICK_TOKEN -e KERNELPICK_REPORT_TOKEN -v kernelpick:/data kernelpick-server
#
# docker build --target tuner -t kernelpick-tuner .
# docker run --device /dev/kfd --device /dev/dri -v kernelpick:/data kernelpick-tuner tune quickstart

# Any image whose python3 has torch and Triton, such as the one that your engine runs in.
ARG TUNER_BASE=rocm/pytorch:rocm7.2.4_ubuntu24.04_py3.12_pytorch_release_2.10.0

FROM python:3.12-slim AS wheel
COPY . /src
RUN python -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /src

FROM ${TUNER_BASE} AS tuner
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    --mount=source=scripts/torch_guard.py,target=/torch_guard.py \
    python3 /torch_guard.py python3 -m pip install --no-cache-dir "$(echo /wheel/*.whl)[rocm,postgres]"
# The server's user owns the volume and the database, whichever image comes first. The tuner is root, and may write both.
RUN install -d -o 10001 -g 10001 /data && install -m 644 -o 10001 -g 10001 /dev/null /data/kernelpick.db
ENV KERNELPICK_DB=/data/kernelpick.db
VOLUME /data
ENTRYPOINT ["kernelpick"]
CMD ["--help"]

FROM python:3.12-slim AS server
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    python -m pip install --no-cache-dir "$(echo /wheel/*.whl)[server,postgres]"
RUN useradd --uid 10001 --user-group --no-create-home kernelpick && install -d -o 10001 -g 10001 /data
USER 10001:10001
ENV KERNELPICK_DB=/data/kernelpick.db
VOLUME /data
EXPOSE 8470
HEALTHCHECK --interval=30s --timeout=5s --start-period=15s \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8470/readyz', trust_env=False).raise_for_status()"]
ENTRYPOINT ["kernelpick"]
# Beyond loopback, so it refuses to start without KERNELPICK_TOKEN.
CMD ["serve", "--host", "0.0.0.0", "--port", "8470"]
