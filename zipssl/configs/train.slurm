#!/usr/bin/env bash
# Trains on several hosts, and requeues itself until the run is finished:
#
#   sbatch --nodes 4 train.slurm ssl.pretrain --config base-pretrain
#
# The manifests and --exp-dir must be on a disk that every host sees. A later job may have another number of hosts.
#SBATCH --job-name zipssl
#SBATCH --ntasks-per-node 1
#SBATCH --gpus-per-node 8
#SBATCH --cpus-per-task 32
#SBATCH --time 24:00:00
#SBATCH --signal B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode append
set -uo pipefail

# Five minutes before the limit the ranks get SIGUSR1: they save at their next update, and end.
# The signal goes past torchrun, which would kill them 30 s after passing it on.
torchrun_on_host() {
  local stopping=0
  trap '' USR1 # torchrun inherits this, and so does a rank until it is ready
  torchrun "$@" &
  local agent=$!
  trap 'stopping=1' USR1 TERM
  while kill -0 "$agent" 2>/dev/null; do
    ((stopping)) && pkill -USR1 -P "$agent"
    sleep 1
  done
  wait "$agent"
}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240 # for a SIGTERM that does reach torchrun; older ones ignore it
out_of_time=0
trap 'out_of_time=1; scancel --signal USR1 "$SLURM_JOB_ID"' USR1

first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --kill-on-bad-exit bash -c "$(declare -f torchrun_on_host); torchrun_on_host \"\$@\"" torchrun \
  --nnodes "$SLURM_NNODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" --max-restarts 3 \
  --rdzv-backend c10d --rdzv-endpoint "$first_host:${RDZV_PORT:-29400}" --rdzv-id "$SLURM_JOB_ID" \
  -m "$@" &
step=$!
status=0
wait "$step" || status=$?
if ((out_of_time)); then
  wait "$step"
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
