# Runs compose.yaml's worker on vLLM and NVIDIA GPUs:
#   docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
services:
  worker:
    build:
      args: {DEVICE: gpu}
    # With the engine named, a missing GPU is an error and not a slow worker.
    command: [corral, worker, ibm-granite/granite-4.0-350m, --engine=vllm]
    # Docker's 64 MiB cannot hold the queues between vLLM's processes on several GPUs.
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
