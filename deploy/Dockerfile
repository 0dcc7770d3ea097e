# One image for the Ray head, its workers and experiments. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t spectre-ray:cpu .
#   docker build -f deploy/Dockerfile -t spectre-ray:cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /opt/spectre-ray
COPY constraints.txt ./

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --constraint constraints.txt --index-url "$TORCH_INDEX" torch

FROM base AS cuda
# Triton compiles its launcher at run time. CUDA 13 comes with torch, and needs driver 580 or later.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
ARG TORCH_INDEX=https://pypi.org/simple
RUN pip install --constraint constraints.txt --index-url "$TORCH_INDEX" torch
# Where a node that has no NVIDIA container runtime mounts its driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${DEVICE}
COPY LICENSE README.md pyproject.toml ./
COPY spectre_ray spectre_ray
# The sources go, or Ray's workers would import them from here, with no bytecode.
RUN pip install --constraint constraints.txt . && rm -rf build spectre_ray spectre_ray.egg-info
COPY serve_configs serve_configs

# A Ray head asks cloud metadata addresses where it is, unless it finds this file.
RUN useradd --uid 1000 --user-group --create-home spectre \
    && echo '{}' > /home/spectre/ray_bootstrap_config.yaml \
    && install --directory --owner spectre --group spectre /cache

# Only /cache, /tmp and /dev/shm are written to, so the rest can be read-only.
ENV HOME=/home/spectre \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/kernels \
    XDG_CACHE_HOME=/tmp/cache \
    TRITON_CACHE_DIR=/tmp/cache/triton \
    MPLCONFIGDIR=/tmp/cache/matplotlib \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled
# By number, which is how Kubernetes can tell that it is not root.
USER 1000:1000

# One machine's fleet, on loopback: use `docker run --network host`. KubeRay runs `ray start` instead.
CMD ["spectre", "serve", "serve_configs/fleet.yaml"]
