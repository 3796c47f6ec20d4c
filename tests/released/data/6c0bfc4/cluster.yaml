version: 1
controller: {replicas: 2}
gateway:
  port: 8443
  replicas: 2
  host: 0.0.0.0
  api_key: env:TEAM_KEY
  keys: keys.yaml
  routing: least-loaded
  cors_origin: [http://localhost:5173]
  max_inputs: 50
ui: {host: 0.0.0.0, port: 7861}
redis: env:REDIS_URL
models:
  - model: team/large
    name: large
    engine_args: {max_num_seqs: 128, enforce_eager: true}
    replicas: {min: 1, max: 4, target_requests: 8, upscale_seconds: 5, downscale_seconds: 60}
    cpus: 2
    gpus: 2
    accelerator_type: A10G
    max_context: 4096
  - model: ./small
    chat_template: llama-3
    tool_format: mistral
    stop_id: [1, 2]
    gpus: 0.5
    drain_seconds: 5
