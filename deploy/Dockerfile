# From the repository's root: docker build -f deploy/Dockerfile -t corral .
# For vLLM on NVIDIA GPUs, add: --build-arg DEVICE=gpu
ARG DEVICE=cpu

FROM python:3.11-slim AS cpu

# vLLM needs nvcc for the kernels that do not come precompiled.
FROM nvidia/cuda:13.2.1-devel-ubuntu24.04 AS gpu
RUN apt-get update && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
# Frees id 1000, so that both images can write to one volume of models.
RUN userdel ubuntu

FROM ${DEVICE}
ARG DEVICE
ARG EXTRAS=hf,ui,documents,audio,ray,redis,postgres,otel
ARG PIP_NO_CACHE_DIR=1
# Triton compiles with gcc at run time, and KubeRay's probes call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /src/
COPY corral /src/corral
COPY controller /src/controller
COPY deploy /src/deploy
COPY gateway /src/gateway
COPY webui /src/webui
COPY workers /src/workers
# `vllm download-kernels` runs the same command, but needs a GPU, which a build does not have.
RUN if [ "$DEVICE" = gpu ]; \
    then pip install "/src[vllm,${EXTRAS}]" && flashinfer download-kernels; \
    else pip install "/src[${EXTRAS}]"; \
    fi && rm -rf /src
RUN useradd --create-home --uid 1000 corral && install --directory --owner corral /home/corral/.cache
USER corral
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none
EXPOSE 8000
# It starts once it has keys, as from --env CORRAL_API_KEY, or else --env CORRAL_NO_AUTH=1.
CMD ["corral", "serve", "--host", "0.0.0.0"]
