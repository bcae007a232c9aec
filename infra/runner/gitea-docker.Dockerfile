# For a Gitea pool with `docker = true`. Jobs run as root, which starts the daemon.
FROM node:24-trixie-slim

RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl docker-buildx docker-cli docker.io git \
    && rm -rf /var/lib/apt/lists/*
