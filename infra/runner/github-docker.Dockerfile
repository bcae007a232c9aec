# For a GitHub pool with `docker = true`. The base has Docker's programs, but not what the daemon needs.
FROM ghcr.io/actions/actions-runner:latest

USER root
RUN apt-get update \
    && apt-get install -y --no-install-recommends iptables pigz xz-utils \
    && rm -rf /var/lib/apt/lists/*
USER runner
