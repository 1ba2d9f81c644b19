# docker compose -f docker/compose.yaml up --build --scale worker=3
name: dataloader

x-role: &role
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      BASE: ${DATALOADER_BASE:-python:3.11-slim}
      EXTRAS: ${DATALOADER_EXTRAS:-}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  volumes: ["keys:/keys:ro"]
  environment:
    DATALOADER_ADDRESS: tcp://coordinator:5555

services:
  keygen:
    <<: *role
    entrypoint: [sh, -c, 'test -e "$$DATALOADER_KEY" || dataloader keygen "$$DATALOADER_KEY"']
    volumes: ["keys:/keys"]

  coordinator:
    <<: *role
    command: [serve, custom.toml, --bind, "tcp://0.0.0.0:5555", --workers, "0"]
    restart: unless-stopped
    depends_on:
      keygen: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, dataloader, status, --connect, "tcp://127.0.0.1:5555"]
      interval: 10s
      timeout: 10s
      start_period: 60s

  worker:
    <<: *role
    command: [worker, -n, "2"]
    restart: unless-stopped
    stop_grace_period: 30s
    deploy:
      replicas: 2
    depends_on: [coordinator]

  trainer:
    <<: *role
    entrypoint: [python3, trainer.py]
    depends_on: [coordinator]

volumes:
  keys:
