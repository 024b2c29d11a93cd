#!/usr/bin/env bash
# `make test-slurm`: sweeps on a real one-node Slurm. It needs root, and Debian's packages:
#   apt-get install slurmctld slurmd slurm-client iproute2
# This Slurm has no authentication, so it lives in a network namespace of its own, on loopback. For a test alone.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
if [ "${1:-}" != inside ]; then
  command -v slurmctld slurmd sbatch ip >/dev/null || { sed -n '2,3p' "$0" && exit 1; }
  exec unshare --net --uts bash "$0" inside
fi
hostname localhost # Slurm listens on the address of the host name.
ip link set lo up
ip address add 127.0.0.2/8 dev lo # With 127.0.0.1 alone, getaddrinfo finds no IPv4.

work=$(mktemp -d)
cd "$work"
export SLURM_CONF=$work/slurm.conf
cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=node NodeAddr=127.0.0.1 NodeHostname=localhost CPUs=2 RealMemory=8000
PartitionName=main Nodes=node Default=YES State=UP
CONF
mkdir state spool
slurmctld -D >slurmctld.log 2>&1 &
daemons=($!)
slurmd -D -N node >slurmd.log 2>&1 &
daemons+=($!)
clean_up() {
  [ $? -eq 0 ] || tail -n 20 ./*.log ./*/logs/*
  scancel --name=offpolicy || true
  kill "${daemons[@]}"
  wait
  rm -rf "$work"
}
trap clean_up EXIT

wait_until() {
  for _ in $(seq 300); do
    if "$@" 2>/dev/null; then return; fi
    sleep 1
  done
  echo "Timed out waiting for: $*" >&2
  return 1
}
node_is_idle() { [ "$(sinfo --noheader --format=%t)" = idle ]; }
queue_is_empty() { [ -z "$(squeue --noheader)" ]; }
has_checkpoint() { [ -n "$(find "long runs" -name checkpoint.pt -size +100k)" ]; }
has_event_files() { [ "$(find "long runs" -name 'events.out.tfevents.*' -size +4k | wc -l)" -ge "$1" ]; }
is_pending() { [ "$(squeue --noheader --format=%t)" = PD ]; }
start_now() { wait_until is_pending && scontrol update JobId="$1" StartTime=now; } # A requeued task waits two minutes.
wait_until node_is_idle

echo "A task that is pre-empted, and then warned of its time limit, ends as if it had never stopped."
long=(run dqn_lunar.py --seeds 1 -- --total-timesteps 30000 --hidden-sizes 16 --no-compile --eval-episodes 1
  --checkpoint-frequency 3000)
"$root/benchmark/sweep.sh" --runs-dir "long runs" --slurm --sbatch "--time=30 --comment='a test'" "${long[@]}"
task=$(squeue --noheader --array --format=%i)
wait_until has_checkpoint
scontrol requeue "$task"
start_now "$task"
wait_until has_event_files 2
scancel --batch --signal=USR1 "$task"
start_now "$task"
wait_until queue_is_empty
has_event_files 3
"$root/benchmark/sweep.sh" --runs-dir uninterrupted "${long[@]}"
PYTHONPATH=$root "$root/.venv/bin/python" -c '
from pathlib import Path
from benchmark.performance.stress import read_run_fingerprint
(resumed,), (uninterrupted,) = Path("long runs").glob("*__*"), Path("uninterrupted").glob("*__*")
assert read_run_fingerprint(resumed) == read_run_fingerprint(uninterrupted)'

echo "q5 waits for q4, and takes its best."
"$root/benchmark/sweep.sh" q5 q4 --smoke --slurm
[ "$(squeue --noheader --format=%E | grep -c afterany)" -eq 1 ]
wait_until queue_is_empty
grep -h 'Of the q4_ddpg_\* runs in runs' runs/logs/slurm-*.log
[ "$(find runs -name result.json | wc -l)" -eq 9 ]
echo "The Slurm test passed."
