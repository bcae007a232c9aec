# An image for Gitea jobs. The task copies the runner in; actions need only node and git.
FROM node:24-bookworm-slim

RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential ca-certificates curl git zstd \
    && rm -rf /var/lib/apt/lists/*
USER node
