#!/bin/sh
# The main process of a MicroVM. It starts the server that takes AWS's hook calls. See docs/runners.md.
guest=$(dirname "$0")

# A MicroVM starts with a limit of 1,024 open files, which builds and databases run out of.
# shellcheck disable=SC3045 # Every sh that Linux has takes these options.
ulimit -n 65536 2>/dev/null || ulimit -n "$(ulimit -H -n)"

if [ -e "$guest/ca.pem" ]; then
  MUSTER_CA_CERTIFICATES=$(cat "$guest/ca.pem")
  # shellcheck source=crates/stack/src/trust-ca.sh
  . "$guest/trust-ca.sh"
fi

# GitHub's runner brings its own Node.js, and the last match is the newest. Gitea's actions need one on PATH anyway.
for node in "$guest"/../externals/node[2-9][0-9]/bin/node; do :; done
[ -x "$node" ] || node=$(command -v node) || {
  echo 'muster: the image has no Node.js; install version 20 or later in the dockerfile'
  exit 1
}

# This shell stays and waits, because as PID 1 it thereby reaps the orphans of job steps.
"$node" "$guest/hooks.mjs" &
wait $!
