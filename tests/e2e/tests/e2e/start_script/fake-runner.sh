#!/bin/sh
# Stands in for either runner program. The test says what it does, in terms of the functions below.
# shellcheck disable=SC2329

if [ "$1" = --version ]; then
  echo "$FAKE_VERSION"
  exit
fi

say() { if [ "$MUSTER_RUNNER_KIND" = github ]; then echo "$1"; else echo "$2" >&2; fi; }
online() { say '2027-01-01 00:00:00Z: Listening for Jobs' 'level=info msg="runner: a, with labels: [x], declare successfully"'; }
job() { say '2027-01-01 00:00:01Z: Running job: build' 'level=info msg="task 7 repo is acme/widgets"'; }
hook_path() {
  if [ "$MUSTER_RUNNER_KIND" = github ]; then
    echo "${ACTIONS_RUNNER_HOOK_JOB_STARTED-}"
  else
    sed -n '/^  hooks:$/{n;s/^    job_started: //p;}' config.yaml
  fi
}
run_hook() {
  case $(hook_path) in *.sh) sh -e "$(hook_path)" ;; *) "$(hook_path)" ;; esac
  echo "the hook ended with $?"
}
refusal='unknown: rpc error: code = Unauthenticated desc = unregistered runner'
fetch_refused() { echo "time=\"2027-01-01T00:00:02Z\" level=error msg=\"failed to fetch task\" error=\"$refusal\"" >&2; }
report_refused() { echo "time=\"2027-01-01T00:00:02Z\" level=warning msg=\"Update$1 error: $refusal, retrying until reconnected\"" >&2; }
await() { until [ -e "$STAGE/cue.$1" ]; do sleep 0.05; done; }
heed_signals() {
  trap 'echo got INT; exit 0' INT
  trap 'echo got TERM; exit 0' TERM
}

echo $$ >>"$STAGE/runner.pid"
eval "$FAKE_PLOT"
