# From the repository's root: docker build -f deploy/Dockerfile -t corral .
# For GPUs, add: --build-arg EXTRAS=vllm,hf,ui,ray,redis
FROM python:3.11-slim
ARG EXTRAS=hf,ui,ray,redis
# vLLM compiles kernels when it starts, and KubeRay's probes call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /src/
COPY corral /src/corral
COPY controller /src/controller
COPY deploy /src/deploy
COPY gateway /src/gateway
COPY webui /src/webui
COPY workers /src/workers
RUN pip install --no-cache-dir "/src[${EXTRAS}]" && rm -rf /src
RUN useradd --create-home corral && install --directory --owner corral /home/corral/.cache
USER corral
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none
EXPOSE 8000
CMD ["corral", "serve", "--host", "0.0.0.0"]
