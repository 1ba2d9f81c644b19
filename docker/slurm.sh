#!/usr/bin/env bash
# The coordinator and the trainer on the first node, and a pool on each of the others:
#
#   sbatch docker/slurm.sh configs/custom.toml python3 docker/trainer.py
#
# The submitting folder and the Python environment must be on a file system that all nodes share.
#SBATCH --job-name=dataloader
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
set -euo pipefail

if (($# < 2 || SLURM_JOB_NUM_NODES < 2)); then
    echo "usage: sbatch --nodes=N slurm.sh CONFIG TRAINER [ARGUMENT...], with N of 2 or more" >&2
    exit 2
fi
config=$1
shift
pools=$((SLURM_JOB_NUM_NODES - 1))
export DATALOADER_ADDRESS="tcp://$SLURMD_NODENAME:${DATALOADER_PORT:-5555}"
export DATALOADER_KEY="$PWD/.dataloader-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}.key"

finish() {
    jobs -p | xargs -r kill 2>/dev/null || true
    wait
    rm -f "$DATALOADER_KEY"
}
dataloader keygen "$DATALOADER_KEY"
trap finish EXIT
trap 'exit 143' TERM

# Every interface, since a node's own name may resolve to loopback.
dataloader serve "$config" --bind "tcp://0.0.0.0:${DATALOADER_ADDRESS##*:}" --workers 0 &
# Pools start beside the config, where its modules are. Losing one does not end the others.
srun --nodes="$pools" --ntasks="$pools" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    --exclude="$SLURMD_NODENAME" --chdir="$(realpath "$(dirname "$config")")" \
    --no-kill --kill-on-bad-exit=0 --wait=0 \
    dataloader worker -n "$SLURM_CPUS_PER_TASK" &
"$@" &
wait $!
