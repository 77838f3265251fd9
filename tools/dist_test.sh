#!/usr/bin/env bash
# On a machine with no GPU, GPUS is the number of CPU processes.
set -euo pipefail
[ $# -ge 3 ] || { echo "usage: $0 CONFIG CHECKPOINT GPUS [flags of test.py]" >&2; exit 2; }
CONFIG=$1 CHECKPOINT=$2 GPUS=$3
exec bash "$(dirname "$0")/launch.sh" torchrun "$GPUS" test.py "$CONFIG" "$CHECKPOINT" "${@:4}"
