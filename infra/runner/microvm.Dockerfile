# The default image of a pool of MicroVMs. Muster adds the pool's `packages`, the runner and the guest program.
# To replace it, copy this file, change it, and name the copy in the pool's `dockerfile`.
FROM public.ecr.aws/docker/library/ubuntu:24.04

ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        build-essential ca-certificates cmake curl file gh git git-lfs gnupg iproute2 jq libssl-dev locales \
        lsb-release openssh-client pkg-config python-is-python3 python3-pip python3-venv rsync sudo tzdata unzip \
        wget xz-utils zip zstd \
        docker-buildx docker-compose-v2 docker.io iptables pigz \
        libicu74 libkrb5-3 liblttng-ust1t64 libyaml-0-2 \
    && rm -rf /var/lib/apt/lists/*

COPY --from=public.ecr.aws/docker/library/node:26-slim /usr/local/bin/node /usr/local/bin/
COPY --from=public.ecr.aws/docker/library/node:26-slim /usr/local/include/ /usr/local/include/
COPY --from=public.ecr.aws/docker/library/node:26-slim /usr/local/lib/node_modules/ /usr/local/lib/node_modules/
COPY --from=public.ecr.aws/aws-cli/aws-cli:latest /usr/local/aws-cli/ /usr/local/aws-cli/
RUN ln -s ../lib/node_modules/npm/bin/npm-cli.js /usr/local/bin/npm \
    && ln -s ../lib/node_modules/npm/bin/npx-cli.js /usr/local/bin/npx \
    && ln -s ../aws-cli/v2/current/bin/aws /usr/local/bin/aws \
    && mkdir /opt/hostedtoolcache

# Some `setup-*` actions choose their download by ImageOS, and their programs work only from this directory.
ENV LANG=C.UTF-8 ImageOS=ubuntu24 RUNNER_TOOL_CACHE=/opt/hostedtoolcache
