#!/bin/sh
# Starts the Docker daemon in a MicroVM, which has no init system to prepare for it.
set -u
cgroups=$MUSTER_CGROUPS

if [ ! -e "$cgroups/cgroup.controllers" ] && [ ! -d "$cgroups/memory" ]; then
  mkdir -p "$cgroups" && mount -t cgroup2 cgroup2 "$cgroups"
fi

# A cgroup that holds processes cannot hand controllers to its children, unless it is the kernel's own root.
if [ -e "$cgroups/cgroup.controllers" ] && mkdir -p "$cgroups/init"; then
  # shellcheck disable=SC2013 # The list changes as its processes move, so it is read whole first.
  for process in $(cat "$cgroups/cgroup.procs"); do echo "$process" >>"$cgroups/init/cgroup.procs"; done
  read -r controllers <"$cgroups/cgroup.controllers"
  for controller in $controllers; do echo "+$controller" >>"$cgroups/cgroup.subtree_control"; done
fi 2>/dev/null

# Docker cannot set up its bridge with an iptables that the kernel does not support.
if ! iptables -t nat -nL >/dev/null 2>&1 && legacy=$(command -v iptables-legacy); then
  update-alternatives --set iptables "$legacy"
fi

# Firecracker answers with a TTL of 1, which would not survive the hop to a container. This range has the resolver, and
# the metadata service with the role's keys.
iptables -t mangle -A PREROUTING -s "$MUSTER_RESOLVER/30" -j TTL --ttl-set 64

# A MicroVM's outbound UDP is blocked, so containers can ask only AWS's own resolver.
exec dockerd --dns "$MUSTER_RESOLVER" "$@"
