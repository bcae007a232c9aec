#!/bin/sh
# Runs one ephemeral CI runner and exits with a code that says what became of it.
# A task definition carries this text inline, as `sh -c`, without the lines that are comments. See docs/runners.md.
# CDK takes a bare name in braces for a template parameter, so a variable has braces only with an operator.
# shellcheck disable=SC2329 # Timers and traps call functions by name.
set -u

RAN=0 IDLE=80 CANNOT_START=81 TOO_OLD=82 NEVER_ONLINE=83 TIME_LIMIT=84 SIGNALLED=85 DIED=86 FORBIDDEN=87

finish() {
  printf 'muster: %s\n' "$2"
  exit "$1"
}

# require_seconds NAME VALUE
require_seconds() {
  case $2 in '' | *[!0-9]* | 0?*) finish $CANNOT_START "could not start: $1 must be whole seconds" ;; esac
}

# Sets `heirs` to the ids of the processes that inherited the variable $1 from us.
find_heirs() {
  heirs='' mark=$1=$dir
  # Alpine's grep has no -z, and ends a line at a NUL without it.
  options=-lszF
  echo | grep -qz '' 2>/dev/null || options=-lsF
  set -- /proc/[0-9]*/environ
  # shellcheck disable=SC2013 # These paths hold no spaces.
  for heir in $(grep $options "$mark" "$@"); do
    heir=${heir#/proc/}
    heir=${heir%/*}
    [ "$heir" = $$ ] || heirs="$heirs $heir"
  done
}

# signal_heirs SIGNAL VARIABLE
signal_heirs() {
  find_heirs "$2"
  for heir in $heirs; do kill "-$1" "$heir" 2>/dev/null; done
}

clean_up() {
  trap '' TERM INT
  # shellcheck disable=SC2016
  [ -s "$dir/docker.pid" ] && $sudo sh -c 'kill "$(cat "$0")"' "$dir/docker.pid"
  # Several rounds, since a process can fork while it is being looked for.
  for _ in 1 2 3 4; do signal_heirs KILL MUSTER_TASK_DIR; done
  rm -rf "$dir"
}

# /proc/PID/environ keeps what a process began with, so start again without the credential.
hide_credential() {
  [ "${MUSTER_CREDENTIAL-}" ] || finish $CANNOT_START "could not start: MUSTER_CREDENTIAL is not set"
  MUSTER_TASK_DIR=$(mktemp -d "${TMPDIR:-/tmp}/muster.$$.XXXXXX") ||
    finish $CANNOT_START "could not start: set TMPDIR to a writable directory"
  export MUSTER_TASK_DIR
  printf %s "$MUSTER_CREDENTIAL" >"$MUSTER_TASK_DIR/credential"
  unset MUSTER_CREDENTIAL
  [ -r /proc/$$/cmdline ] || return 0
  IFS=$(printf '\001')
  set -f
  # shellcheck disable=SC2046
  exec $(tr '\000' '\001' </proc/$$/cmdline)
}

# The listener keeps its credentials beside its bin directory, so a shared installation is
# mirrored. Its own programs are copied, because .NET follows links to find that directory.
use_private_root() {
  bin=$(dirname "$(readlink -f "$program")")
  [ -e "$bin/Runner.Listener.dll" ] || return 0
  program=$dir/bin/Runner.Listener
  mkdir bin && ln -s "$bin"/* bin/ && rm bin/Runner.* && cp "$bin"/Runner.* bin/ &&
    ln -s "$bin/../externals" "$bin"/../*.sh* .
}

# write_hook PATH: a job-started hook that tells us of the job, then runs the image's or the pool's own.
# A failing hook fails the job, so this returns false wherever ours might not run.
write_hook() {
  hook=$1 own_hook=${ACTIONS_RUNNER_HOOK_JOB_STARTED-}
  # GitHub's runner does not quote a hook's path, and picks the interpreter by its extension.
  case $hook$own_hook in *[!A-Za-z0-9/._-]*) return 1 ;; esac
  case $own_hook in '' | *.sh) ;; *) return 1 ;; esac
  # Running it while it is empty shows whether programs may run from this directory.
  echo '#!/bin/sh' >"$hook" && chmod +x "$hook" && "$hook" 2>/dev/null || return 1
  # Muster cannot remove the runner of a repository that has moved beyond its credential's reach. The hook waits
  # to be killed, since after a mere failure the steps with `if: always()` would run.
  [ -z "${MUSTER_OWNERS-}" ] || cat >>"$hook" <<EOF
case \$(printf %s "\${GITHUB_REPOSITORY%%/*}" | tr A-Z a-z) in
  '' | $MUSTER_OWNERS) ;;
  *) echo forbidden 1<>$dir/events; sleep 60; exit 1 ;;
esac
EOF
  echo "echo job 2>/dev/null 1<>$dir/events || true" >>"$hook"
  [ -z "$own_hook" ] || echo "exec '$(command -v bash || command -v sh)' -e $own_hook" >>"$hook"
}

prepare_github() {
  oldest=2.294.0 arguments=run grace=25 stop_signal=TERM
  if program=$(command -v /opt/muster/bin/Runner.Listener || command -v Runner.Listener); then
    use_private_root || finish $CANNOT_START "could not start: cannot mirror $bin in $dir"
  elif program=/home/runner/bin/Runner.Listener && [ -x $program ]; then
    cd /home/runner || exit $CANNOT_START
  else
    finish $CANNOT_START "could not start: no Runner.Listener on PATH or in /home/runner/bin; set runner_image to have it copied in"
  fi
  jit_config=$credential
  export ACTIONS_RUNNER_RETURN_VERSION_DEPRECATED_EXIT_CODE=1
  # GitHub's image sets this, which prints each job's event and variables into the task's log.
  [ "${MUSTER_PRINT_LOG-}" = 1 ] || unset ACTIONS_RUNNER_PRINT_LOG_TO_STDOUT
  write_hook "$dir/job-started.sh" && export ACTIONS_RUNNER_HOOK_JOB_STARTED="$hook"
  # A shell starts background programs with INT ignored, and INT is how steps are cancelled.
  if /usr/bin/env --default-signal true 2>/dev/null; then
    wrapper='/usr/bin/env --default-signal' stop_signal=INT
  fi
}

may_use_docker() {
  socket=${DOCKER_HOST:-unix:///var/run/docker.sock}
  [ "${MUSTER_DOCKER-}" = 1 ] || [ "${socket#unix://}" = "$socket" ] || [ -e "${socket#unix://}" ]
}

prepare_gitea() {
  oldest=0.2.12 arguments='daemon --config config.yaml' grace=5 stop_signal=TERM
  program=$(PATH=/opt/muster:$PATH && { command -v gitea-runner || command -v act_runner; }) ||
    finish $CANNOT_START "could not start: no gitea-runner or act_runner in /opt/muster or on PATH"
  printf %s "$credential" | base64 -d >.runner 2>/dev/null ||
    finish $CANNOT_START "could not start: MUSTER_CREDENTIAL is not base64"
  # The runner's own limits lie beyond ours. `freeze` relies on the fetch interval.
  cat >config.yaml <<EOF
runner:
  timeout: $((MUSTER_JOB_TIMEOUT + 60))s
  shutdown_timeout: $((MUSTER_JOB_TIMEOUT + 120))s
  fetch_timeout: 30s
  fetch_interval: 2s
  fetch_interval_max: 2s
EOF
  # This runner would look for the hook inside a job's `container`, and needs bash for a name in .sh.
  if ! may_use_docker && write_hook "$dir/job-started"; then
    printf '  hooks:\n    job_started: %s\n' "$hook" >>config.yaml
  fi
  [ "${MUSTER_DOCKER-}" != 1 ] || use_job_container
}

# Gitea's runner starts `services:` only for a job that is in a container, so every job gets one.
use_job_container() {
  grace=25
  sed 's|:host"|:docker://muster/job"|g' .runner >.runner.new && mv .runner.new .runner
  # The workspace has the same path inside and outside, so that a step's `docker run -v "$PWD":/src` finds it.
  cat >>config.yaml <<EOF
container:
  force_pull: false
  bind_workdir: true
  valid_volumes: ['**']
EOF
}

# Makes the image of a job that names no `container:`, from this task's own files, user and variables.
make_job_image() {
  docker image inspect muster/root >/dev/null 2>&1 ||
    $sudo tar -c -C / --exclude=./dev --exclude=./proc --exclude=./run --exclude=./sys --exclude=./var/lib/docker \
      --exclude=".$dir" . | docker import - muster/root
  set -- --user "$(id -u):$(id -g)"
  # shellcheck disable=SC2013 # These names hold no spaces.
  for name in $(awk 'BEGIN { for (name in ENVIRON) print name }'); do
    case $name in MUSTER_* | DOCKER_HOST | HOSTNAME | OLDPWD | PWD | SHLVL | _) ;; *) set -- "$@" --env "$name" ;; esac
  done
  docker run --name muster-job "$@" muster/root true && docker commit muster-job muster/job && docker rm muster-job
}

print_version() { ACTIONS_RUNNER_PRINT_LOG_TO_STDOUT='' "$program" --version 2>&1; }

check_version() {
  # GitHub's runner aborts in an image without the ICU library, unless .NET is told to do without it.
  output=$(print_version) || case $output in
    *'ICU package'*)
      export DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1 DOTNET_SYSTEM_GLOBALIZATION_PREDEFINED_CULTURES_ONLY=0
      output=$(print_version)
      ;;
    *) false ;;
  esac || finish $CANNOT_START "could not start: $program --version failed: $output"
  version=$(printf '%s\n' "$output" | grep -Eo '[0-9]+\.[0-9]+\.[0-9]+' | head -n 1)
  echo "muster: ${program##*/} version ${version:-unknown}"
  lower=$(printf '%s\n' "$oldest" "${version:-$oldest}" | sort -t. -k1,1n -k2,2n -k3,3n | head -n 1)
  [ "$lower" = "$oldest" ] ||
    finish $TOO_OLD "runner too old: one-job mode needs $oldest or later; use a newer image"
}

# Everything below reports to `supervise`, one event a line, on descriptor 3.

# after SECONDS FUNCTION: sets the one timer, replacing the last.
after() {
  timer=$((timer + 1)) on_timer=$2
  (trap '' TERM && sleep "$1" && echo "timer $timer") >&3 2>/dev/null &
}

start_docker() {
  after "$MUSTER_CONNECT_TIMEOUT" no_docker
  {
    # In a MicroVM that has just started, the daemon can fail until the network has settled.
    for _ in 1 2 3; do
      $sudo "${MUSTER_DOCKERD:-dockerd}" --pidfile "$dir/docker.pid" >>"$dir/docker.log" 2>&1 3>&-
      sleep 0.7
    done
    echo docker-exit >&3
  } &
  {
    until docker info >/dev/null 2>&1; do sleep 0.2; done
    if [ "$kind" != gitea ] || make_job_image >>"$dir/docker.log" 2>&1; then echo docker-up; else echo no-job-image; fi >&3
  } &
}

# no_docker [REASON]
no_docker() {
  tail -n 20 "$dir/docker.log"
  finish $CANNOT_START "could not start: ${1:-dockerd does not answer; it needs a privileged task, and root or sudo}"
}

# launch [LAST_STATUS]. The exit status travels behind the output, so no marker is overtaken.
launch() {
  {
    trap : TERM
    case ${1-} in
      2) sleep 5 ;;
      3 | 4) for _ in $(seq 30); do rm update.finished 2>/dev/null && break; sleep 1; done ;;
    esac
    [ "$jit_config" ] && export ACTIONS_RUNNER_INPUT_JITCONFIG="$jit_config"
    # shellcheck disable=SC2016,SC2086
    MUSTER_RUNNER_DIR=$dir sh -c 'echo "pid $$" >&3; exec "$@" 3>&-' sh $wrapper "$program" $arguments
    echo "$dir:exit $?"
  } 2>&1 | relay &
}

relay() {
  trap '' TERM
  while IFS= read -r line; do
    case $line in
      *"$dir:exit "*)
        [ "${line%"$dir:exit "*}" ] && printf '%s\n' "${line%"$dir:exit "*}"
        echo "exit ${line##* }" >&3
        continue
        ;;
      *) "read_line_of_$kind" ;;
    esac
    printf '%s\n' "$line"
  done
}

read_line_of_github() {
  case $line in
    '[WORKER '*) ;; # The worker's log, where the pool asks for it, quotes the job's own text.
    *'Running job:'*) echo job ;;
    *'Listening for Jobs'*) echo online ;;
    *' completed with result:'*) echo completed ;;
    *'is deprecated and cannot receive messages'*) echo deprecated ;;
  esac >&3
}

read_line_of_gitea() {
  case $line in
    *'msg="task started"'* | *'task '[0-9]*' repo is '*) echo job ;;
    *'declare successfully'*) echo online ;;
    # This ends a job, so it counts only at the start of the runner's own line, where no job's text can be.
    *'unregistered runner'*)
      case ${line#time=\"*\" } in
        'level=warning msg="UpdateTask error: '* | 'level=warning msg="UpdateLog error: '*) echo job && echo unregistered ;;
        'level=error msg="failed to fetch task" '*) echo unregistered ;;
      esac
      ;;
  esac >&3
}

has_worker() {
  find_heirs MUSTER_RUNNER_DIR
  for heir in $heirs; do grep -qsx Runner.Worker "/proc/$heir/comm" && return; done
  return 1
}

# The listener calls a worker's death a failed job, and gives its status only in its newest log file.
worker_status() {
  for log in _diag/Runner_*.log; do :; done
  sed -n 's/^\[[^]]* JobDispatcher] Worker finished for job [-0-9a-f]*\. Code: //p' "$log" 2>/dev/null
}

signal_runner() { [ "$pid" ] && kill "-$1" "$pid" 2>/dev/null; }
kill_runner() { signal_runner KILL; }

end_steps() {
  signal_heirs TERM MUSTER_RUNNER_DIR
  # shellcheck disable=SC2046 # Each id is an argument.
  [ "${MUSTER_DOCKER-}" != 1 ] || docker kill $(docker ps --quiet) >/dev/null 2>&1 &
}

# stop CODE REASON [GRACE [FUNCTION]]: asks the runner to end, and fixes what its end will mean.
stop() {
  verdict=$1 reason=$2
  [ "$pid" ] || finish "$verdict" "$reason"
  signal_runner "$stop_signal"
  signal_runner CONT
  # Gitea's runner would wait for its job. With the steps gone, it reports a failure and ends.
  [ "$kind $phase" = 'gitea busy' ] && end_steps
  after "${3:-$grace}" "${4:-kill_runner}"
}

# stop_unless_busy CODE REASON: for a runner that has announced no job, which does not prove that it has none.
stop_unless_busy() {
  if [ "$kind" = gitea ]; then
    # It ends on TERM only once it has no job, so one that stays is taken to have one.
    stop "$1" "$2" 60 on_job
  elif has_worker; then
    on_job
  else
    stop "$1" "$2" 60
  fi
}

never_online() { stop_unless_busy $NEVER_ONLINE "the runner was not online after $MUSTER_CONNECT_TIMEOUT s; check its route to the forge"; }
retire() { stop_unless_busy $IDLE "idle: no job came in $MUSTER_IDLE_TIMEOUT s"; }
time_limit() { stop $TIME_LIMIT "the job passed its time limit of $MUSTER_JOB_TIMEOUT s"; }

# While the runner is frozen, a job that it has announced reaches us and no other can begin.
freeze() {
  signal_runner STOP
  if [ "$kind" = gitea ]; then after 4 thaw; else after 1 retire; fi
}

# TERM aborts a fetch in flight, and with it a job just assigned. After two intervals frozen,
# Gitea's runner fetches at once and then rests, so one second later no fetch is in flight.
thaw() {
  signal_runner CONT
  after 1 retire
}

on_online() {
  [ "$phase" = connecting ] || return
  phase=idle
  [ "$kind" = gitea ] && rm -f .runner
  [ "$verdict" ] || after "$MUSTER_IDLE_TIMEOUT" freeze
}

on_job() {
  [ "$phase" = busy ] && return
  phase=busy
  signal_runner CONT
  case $kind:$verdict in
    *: | "gitea:$IDLE" | "gitea:$NEVER_ONLINE") verdict= && after "$MUSTER_JOB_TIMEOUT" time_limit ;;
    "github:$IDLE" | "github:$NEVER_ONLINE") verdict=$DIED reason="a job arrived as the runner was stopping" ;;
  esac
}

# Gitea deletes a runner whose job is cancelled or over. Before 1.27 the steps would run on.
on_unregistered() {
  case $phase:$verdict in
    busy:) stop $RAN "ran a job, which Gitea has cancelled or closed" ;;
    idle:) stop $IDLE "idle: the runner was deregistered" ;;
  esac
}

on_exit() {
  pid=
  [ "$verdict" ] && finish "$verdict" "$reason"
  if [ "$phase" = busy ]; then
    [ "$1" = 0 ] || [ "$completed" ] || finish $DIED "the runner died during its job, with status $1"
    worker=$(worker_status)
    # A worker that ends by itself gives 100 plus the number of the job's result.
    case $worker in
      '' | 10[0-5]) finish $RAN "ran a job" ;;
      *) finish $DIED "the runner's worker died during its job, with status $worker" ;;
    esac
  fi
  if [ "$deprecated" ] || [ "$kind $1" = 'github 7' ]; then
    finish $TOO_OLD "runner too old: GitHub refuses version $version; use a newer image"
  fi
  case $kind:$1:$restarts in
    github:[2346]:[012])
      restarts=$((restarts + 1))
      echo "Restarting the runner after status $1 ($restarts of 3)"
      launch "$1"
      return
      ;;
  esac
  [ "$phase" = idle ] && finish $IDLE "idle: the runner ended with status $1 and no job, as when it is deregistered"
  finish $CANNOT_START "could not start: the runner ended with status $1 before it was online"
}

# The build of a MicroVM's image gets this far as a job would, and then runs its check in place of the runner.
run_check() {
  sh "$MUSTER_CHECK" "$program" || finish $CANNOT_START "the image failed its check"
  finish $RAN "the image passed its check"
}

connect() {
  [ -z "${MUSTER_CHECK-}" ] || run_check
  phase=connecting
  after "$MUSTER_CONNECT_TIMEOUT" never_online
  launch
}

supervise() {
  trap : TERM
  phase=docker timer=0 restarts=0 pid='' verdict='' completed='' deprecated=''
  if [ "${MUSTER_DOCKER-}" = 1 ]; then start_docker; else connect; fi
  while :; do
    read -r event value <&3 || continue
    case $event in
      docker-up) connect ;;
      docker-exit) [ "$phase" = docker ] && no_docker ;;
      no-job-image) no_docker "Docker cannot run a container with this task's files, which needs tar and awk" ;;
      pid) pid=$value ;;
      online) on_online ;;
      job) on_job ;;
      forbidden) finish $FORBIDDEN "refused a job: its repository now has an owner that is not in \`repos\`" ;;
      unregistered) on_unregistered ;;
      completed) completed=1 ;;
      deprecated) deprecated=1 ;;
      timer) [ "$value" = "$timer" ] && $on_timer ;;
      signal) case $verdict in '' | "$IDLE") stop $SIGNALLED "stopped by a signal" ;; esac ;;
      exit) on_exit "$value" ;;
    esac
  done
}

trap 'finish $SIGNALLED "stopped by a signal"' TERM INT
case ${MUSTER_TASK_DIR-} in */muster.$$.*) ;; *) hide_credential ;; esac
dir=$MUSTER_TASK_DIR kind=${MUSTER_RUNNER_KIND-} sudo='' wrapper='' jit_config=''
trap clean_up EXIT
cd "$dir" || exit $CANNOT_START
credential=$(cat credential)
rm credential
[ "$(id -u)" = 0 ] || sudo='sudo -n'
[ -w "${HOME-}" ] || export HOME="$dir"

require_seconds MUSTER_CONNECT_TIMEOUT "${MUSTER_CONNECT_TIMEOUT-}"
require_seconds MUSTER_IDLE_TIMEOUT "${MUSTER_IDLE_TIMEOUT-}"
require_seconds MUSTER_JOB_TIMEOUT "${MUSTER_JOB_TIMEOUT-}"
# A task definition's variables outrank those of a task's own file, so the file uses another name.
MUSTER_IDLE_TIMEOUT=${MUSTER_SHORT_IDLE_TIMEOUT:-$MUSTER_IDLE_TIMEOUT}
require_seconds MUSTER_SHORT_IDLE_TIMEOUT "$MUSTER_IDLE_TIMEOUT"
case ${MUSTER_OWNERS-} in
  *[!a-z0-9._*\|-]*) finish $CANNOT_START "could not start: MUSTER_OWNERS must be owners' names with | between them" ;;
esac
case $kind in
  github) prepare_github ;;
  gitea) prepare_gitea ;;
  *) finish $CANNOT_START "could not start: MUSTER_RUNNER_KIND must be github or gitea" ;;
esac
check_version

mkfifo "$dir/events" && exec 3<>"$dir/events"
trap 'interrupted=1; echo signal >&3' TERM INT
supervise &
# This process only waits: as PID 1 it thereby reaps the orphans of job steps.
while :; do
  interrupted=
  wait $!
  status=$?
  [ $status -le 128 ] && exit $status
  [ "$interrupted" ] || finish $DIED "the start script's supervisor was killed, with status $status"
done
