#!/usr/bin/env bash
# Repeats the papers' experiments on this host's GPUs, with as many shards side by side as they hold.
# Usage: scripts/eval_papers.sh DATA_DIR OUT_DIR [NAME...]      Repeat the command to resume.
# Under a Slurm array, each task takes a share of its own: sbatch --array=0-3 --gpus=8 scripts/eval_papers.sh ...
set -euo pipefail
[ $# -ge 2 ] || { sed -n '2,4s/^# //p' "$0" >&2; exit 2; }
data=$1 out=$2
shift 2
[ $# -gt 0 ] || set -- specstream hspec dustin dustin-quality sparsespec-l aspire aspire-long memory
IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES:-$(nvidia-smi --query-gpu=index --format=csv,noheader | paste -sd,)}"
host=$((${SLURM_ARRAY_TASK_ID:-0} - ${SLURM_ARRAY_TASK_MIN:-0})) hosts=${SLURM_ARRAY_TASK_COUNT:-1} status=0

# The shell starts background jobs with SIGINT ignored, so Ctrl-C would not reach the shards.
stop() {
  jobs -p | xargs -r kill 2>/dev/null || true
  wait
  exit "$1"
}
trap 'stop 129' HUP
trap 'stop 130' INT
trap 'stop 143' TERM

for name in "$@"; do
  config=configs/eval/$name.yaml
  [ -f "$config" ] || { echo "there is no $config; run this from the project's folder" >&2; exit 2; }
  each=$(sed -n 's/^tensor_parallel: //p' "$config")
  each=${each:-1}
  shards=$((${#gpus[@]} / each)) pids=()
  [ "$shards" -gt 0 ] || { echo "$name needs $each GPUs; leaving it out" >&2; status=1; continue; }
  for ((shard = 0; shard < shards; shard++)); do
    own=$(IFS=,; echo "${gpus[*]:shard*each:each}")
    CUDA_VISIBLE_DEVICES=$own specjax eval --config "$config" --data-dir "$data" --out "$out/$name" \
      --shard "$((host * shards + shard))/$((hosts * shards))" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid" || status=1; done
done
exit "$status"
