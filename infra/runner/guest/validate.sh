#!/bin/sh
# Checks a new image in a VM that AWS then discards, so that a broken image fails its build instead of jobs.
# It goes through the start script, which calls this file back with the runner's path in place of starting it.
# AWS notes which parts of the disk are read here, and fetches those ahead at each launch.
set -eu

if [ $# = 0 ]; then
  # The credential is `{}` in base64.
  export MUSTER_CHECK="$0" MUSTER_CREDENTIAL=e30= MUSTER_CONNECT_TIMEOUT=600 MUSTER_IDLE_TIMEOUT=1 MUSTER_JOB_TIMEOUT=1
  exec sh "$(dirname "$0")/start.sh"
fi

runner=$1
if [ "$MUSTER_RUNNER_KIND" = github ]; then
  # This loads every library of the listener and the worker.
  "$runner" warmup
  for node in "$(dirname "$runner")"/../externals/node[2-9][0-9]/bin/node; do
    [ ! -x "$node" ] || "$node" --version
  done
fi

if [ "${MUSTER_DOCKER-}" = 1 ]; then
  # A job's containers get a network of their own, and need to resolve names from it.
  docker network create muster-check
  docker run --rm --network muster-check public.ecr.aws/docker/library/busybox nslookup -type=a aws.amazon.com.
fi
