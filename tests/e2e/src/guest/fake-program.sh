#!/bin/sh
# Stands in for Docker and for the programs that would change the machine, by the name of the link that calls it.
# It only notes each call. No container starts while the file $FAKE_CALLS.broken exists.
name=${0##*/}
echo "$name $*" >>"$FAKE_CALLS"
case "$name $1" in
  dockerd*)
    trap 'rm "$TMPDIR/docker-up"; exit 0' TERM
    touch "$TMPDIR/docker-up"
    while :; do sleep 0.1; done
    ;;
  'docker info') test -e "$TMPDIR/docker-up" ;;
  'docker image') grep -q '^docker import' "$FAKE_CALLS" ;;
  'docker import') cat >/dev/null ;;
  'docker run') test ! -e "$FAKE_CALLS.broken" ;;
  'sudo -n') shift && exec "$@" ;;
esac
