# GitHub's runner with tools of your own. Rebuild it at least monthly: GitHub refuses old runners.
FROM ghcr.io/actions/actions-runner:latest

USER root
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential python3-venv zstd \
    && rm -rf /var/lib/apt/lists/*
USER runner
