# CORRAL_CLUSTER_TOKEN=... CORRAL_API_KEY=... docker compose -f deploy/compose.yaml up
# For GPUs, add compose.gpu.yaml.
name: corral

x-corral: &corral
  build: {context: .., dockerfile: deploy/Dockerfile}
  init: true
  restart: unless-stopped
  stop_grace_period: 40s

x-environment: &environment
  CORRAL_CLUSTER_TOKEN: ${CORRAL_CLUSTER_TOKEN:?Set it to any long secret}
  CORRAL_CONTROLLER: http://controller:21001
  CORRAL_HOST: 0.0.0.0
  CORRAL_REDIS: redis://redis:6379

services:
  redis:
    image: redis:7-alpine
    restart: unless-stopped
  postgres:
    image: postgres:17-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: corral
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-corral}  # No port is published.
    volumes: ["database:/var/lib/postgresql/data"]
  controller:
    <<: *corral
    command: [corral, controller]
    environment: *environment
  worker:
    <<: *corral
    command: [corral, worker, ibm-granite/granite-4.0-350m]
    environment: *environment
    volumes: ["models:/home/corral/.cache"]
  gateway:
    <<: *corral
    command: [corral, gateway]
    environment:
      <<: *environment
      CORRAL_API_KEY: ${CORRAL_API_KEY:?Set it to the key that clients will send}
      CORRAL_DATABASE: postgresql://corral@postgres/corral
      PGPASSWORD: ${POSTGRES_PASSWORD:-corral}
    ports: ["8000:8000"]

volumes:
  database: {}
  models: {}
