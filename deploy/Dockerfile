# One image for Ray's head and workers. PyTorch's wheels bring CUDA, so a node needs only the NVIDIA driver.
#   docker build -f deploy/Dockerfile -t REGISTRY/slidelake:TAG .
FROM python:3.11-slim
# torch.compile needs a compiler, and KubeRay's health probes need wget.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/slidelake
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY platform platform
COPY queries queries
RUN pip install --no-cache-dir --constraint constraints.txt . && useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
# With its telemetry off, a head would still tell Ray's makers so, unless it has no address to report to.
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=""
CMD ["slidelake", "--help"]
