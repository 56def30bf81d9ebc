#!/usr/bin/env bash
# A throwaway SLURM of two nodes on this machine, for trying launcher=slurm. Its 8 GPUs a node are only declared,
# so jobs that ask for them are accepted and then fail: train with hardware=cpu. Needs root, and on Debian:
#   apt-get install --no-install-recommends slurmctld slurmd slurm-client munge
#
#   launch/local_slurm.sh start /tmp/slurm && export SLURM_CONF=/tmp/slurm/slurm.conf
#   launch/local_slurm.sh stop /tmp/slurm
set -euo pipefail

home=$(realpath -m "${2:?usage: local_slurm.sh start|stop FOLDER [FIRST_OF_THREE_PORTS]}")
port=${3:-26817}
export SLURM_CONF=$home/slurm.conf

configure() {
  mkdir -p "$home/state" "$home/gpus"
  for gpu in 0 1 2 3 4 5 6 7; do # SLURM wants a device file for each; these are copies of /dev/null
    [[ -e $home/gpus/$gpu ]] || mknod "$home/gpus/$gpu" c 1 3
  done
  echo "Name=gpu Type=a100 File=$home/gpus/[0-7]" >"$home/gres.conf"
  cat >"$SLURM_CONF" <<EOF
ClusterName=exp
SlurmUser=root
AuthInfo=socket=$home/munge.socket,cred_expire=5 # a requeued job waits this long

# Loopback only
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny

# Everything in one folder
StateSaveLocation=$home/state
SlurmctldLogFile=$home/controller.log
SlurmctldPidFile=$home/controller.pid
SlurmdLogFile=$home/%n.log
SlurmdPidFile=$home/%n.pid
SlurmdSpoolDir=$home/%n

# No cgroups, MPI or mail
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true

SchedulerParameters=batch_sched_delay=0,sched_interval=1
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
ReturnToService=2
KillWait=10
MessageTimeout=30 # an order to end a job that outlasts this is sent again, to the requeued job

# Believe these sizes, whatever the machine has
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=DEFAULT CPUs=64 RealMemory=524288 Gres=gpu:a100:8
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=$((port + 1))
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=$((port + 2))
PartitionName=gpu Nodes=node[1-2] Default=YES PreemptMode=OFF

# A job in urgent that needs the nodes (sbatch --partition=urgent --nodes=2 --exclusive) preempts those in the others
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=urgent Nodes=node[1-2] PriorityTier=2 PreemptMode=OFF
PartitionName=short-grace Nodes=node[1-2] GraceTime=30
PartitionName=no-grace Nodes=node[1-2]
PartitionName=requeueing Nodes=node[1-2] PreemptMode=REQUEUE
EOF
}

wait_until() {
  for _ in {1..150}; do
    "$@" && return
    sleep 0.2
  done
  return 1
}
both_idle() { [[ $(sinfo --noheader --states=idle --format=%D) == 2 ]]; }
queue_empty() { [[ -z $(squeue --noheader) ]]; }
gone() { [[ ! -e /proc/$1/exe ]]; }

start() {
  [[ ! -e $home/controller.pid ]] || { echo "Already started. Stop it first." >&2 && exit 2; }
  configure
  (umask 077 && head --bytes=128 /dev/urandom >"$home/munge.key")
  munged --force --key-file="$home/munge.key" --socket="$home/munge.socket" --seed-file="$home/munge.seed" \
    --log-file="$home/munge.log" --pid-file="$home/munge.pid" 2>>"$home/munge.err"
  slurmctld -c
  for node in node1 node2; do mkdir -p "$home/$node" && slurmd -c -N $node; done
  wait_until both_idle || { echo "The nodes did not come up. See $home/*.log" >&2 && exit 1; }
}

stop() {
  if [[ -e $home/controller.pid ]] && scancel --user=root; then wait_until queue_empty || true; fi
  for daemon in node1 node2 controller munge; do
    pid=$(cat "$home/$daemon.pid" 2>/dev/null) || continue
    if grep --quiet --extended-regexp 'slurm|munge' "/proc/$pid/comm" 2>/dev/null; then
      kill "$pid" && wait_until gone "$pid"
    fi
    rm -f "$home/$daemon.pid"
  done
}

case $1 in
start | stop) "$1" ;;
*) echo "usage: local_slurm.sh start|stop FOLDER [FIRST_OF_THREE_PORTS]" >&2 && exit 2 ;;
esac
