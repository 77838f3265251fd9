#!/usr/bin/env bash
# Takes GPUS, GPUS_PER_NODE, CPUS_PER_TASK and SRUN_ARGS from the environment.
set -euo pipefail
[ $# -ge 3 ] || { echo "usage: $0 PARTITION JOB_NAME CONFIG [CHECKPOINT] [flags of test.py]" >&2; exit 2; }
exec bash "$(dirname "$0")/launch.sh" slurm "$1" "$2" test.py "${@:3}"
