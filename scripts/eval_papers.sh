#!/usr/bin/env bash
# Repeats the papers' experiments on this host's GPUs, with as many shards side by side as they hold.
# Usage: scripts/eval_papers.sh DATA_DIR OUT_DIR [NAME...] [OPTION...]      Repeat the command to resume.
# With no NAME it runs all of configs/eval/. The options, such as --limit 8, go to each `specjax eval`.
# Under a Slurm array, each task takes a share of its own: sbatch --array=0-3 --gpus=8 scripts/eval_papers.sh ...
set -euo pipefail
[[ $# -ge 2 && $1 != -* && $2 != -* ]] || { sed -n '2,5s/^# //p' "$0" >&2; exit 2; }
data=$1 out=$2 configs=()
shift 2

refuse() {
  echo "$1" >&2
  exit 2
}

while [[ $# -gt 0 && $1 != -* ]]; do
  configs+=("configs/eval/$1.yaml")
  shift
done
[ ${#configs[@]} -gt 0 ] || configs=(configs/eval/*.yaml)
for config in "${configs[@]}"; do
  [ -f "$config" ] || refuse "there is no $config; check the name, and run this from the project's folder"
done

# The options may change how many GPUs a shard takes. As in specjax, the flag overrides --set.
by_flag='' by_set='' previous=''
for option in "$@"; do
  case $option in
    --config | --config=* | --data-dir | --data-dir=* | --out | --out=* | --shard | --shard=*)
      refuse "this script sets ${option%%=*} itself; leave it out" ;;
  esac
  [[ $option == --* ]] && joined=$option || joined=$previous=$option
  case $joined in
    --tensor-parallel=*) by_flag=${joined##*=} ;;
    --set=tensor[_-]parallel=*) by_set=${joined##*=} ;;
  esac
  previous=$option
done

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

for config in "${configs[@]}"; do
  name=$(basename "$config" .yaml)
  each=${by_flag:-${by_set:-$(sed -n 's/^tensor_parallel: *\([0-9]*\).*/\1/p' "$config")}}
  [[ ${each:=1} =~ ^[1-9][0-9]{0,5}$ ]] || refuse "tensor_parallel must be a whole number from 1, not $each"
  shards=$((${#gpus[@]} / each)) pids=()
  [ "$shards" -gt 0 ] || { echo "$name needs $each GPUs; leaving it out" >&2; status=1; continue; }
  for ((shard = 0; shard < shards; shard++)); do
    own=$(IFS=,; echo "${gpus[*]:shard*each:each}")
    CUDA_VISIBLE_DEVICES=$own specjax eval --config "$config" --data-dir "$data" --out "$out/$name" \
      --shard "$((host * shards + shard))/$((hosts * shards))" "$@" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid" || status=1; done
done
exit "$status"
