#!/bin/sh
# Runs once in an image's build, just before AWS takes the snapshot that every VM starts from.
set -eu
[ "$MUSTER_RUNNER_KIND ${MUSTER_DOCKER-}" = 'gitea 1' ] || exit 0

# Gitea's jobs run in a container with this image's files. The start script would otherwise copy them at each launch.
# The daemon makes no network and is stopped again, so that the snapshot holds only its files.
"$MUSTER_DOCKERD" --bridge none --iptables=false &
daemon=$!
until docker info >/dev/null 2>&1; do
  kill -0 $daemon
  sleep 0.2
done
tar -c -C / --exclude=./dev --exclude=./proc --exclude=./run --exclude=./sys --exclude=./var/lib/docker . |
  docker import - muster/root
kill $daemon
wait $daemon
