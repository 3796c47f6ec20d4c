version: 1
controller: {host: 0.0.0.0, port: 8001}
gateway: {replicas: 2, keys: keys.yaml, max_file_bytes: 10MB}
database: env:DATABASE_URL
max_memory: 24GB
ui: true
models:
  - model: team/large
    name: [large, gpt-4o]
    revision: stable
    lora: {acme: team/acme}
    replicas: {min: 0, max: 2}
    gpus: 1
  - model: team/small
    engine: remote
    remote_url: http://127.0.0.1:8080
    remote_key: env:SERVER_KEY
