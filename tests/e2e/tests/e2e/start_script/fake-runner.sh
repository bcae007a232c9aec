#!/bin/sh
# Plays either runner program. The test supplies the plot, made of the functions below.
# shellcheck disable=SC2329

if [ "$1" = --version ]; then
  echo "$FAKE_VERSION"
  exit
fi

say() { if [ "$MUSTER_RUNNER_KIND" = github ]; then echo "$1"; else echo "$2" >&2; fi; }
online() { say '2027-01-01 00:00:00Z: Listening for Jobs' 'level=info msg="runner: a, with labels: [x], declare successfully"'; }
job() { say '2027-01-01 00:00:01Z: Running job: build' 'level=info msg="task 7 repo is acme/widgets"'; }
await() { until [ -e "$STAGE/cue.$1" ]; do sleep 0.05; done; }
heed_signals() {
  trap 'echo got INT; exit 0' INT
  trap 'echo got TERM; exit 0' TERM
}

echo $$ >>"$STAGE/runner.pid"
eval "$FAKE_PLOT"
