# corral up deploy/cluster.yaml
gateway:
  port: 8000
ui: false
models:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    name: smol
    engine: hf
    replicas: 2
    cpus: 0.5
    gpus: 0
