#!/usr/bin/env bash
# On a machine with no GPU, GPUS is the number of CPU processes.
set -euo pipefail
[ $# -ge 2 ] || { echo "usage: $0 CONFIG GPUS [flags of train.py]" >&2; exit 2; }
CONFIG=$1 GPUS=$2
exec bash "$(dirname "$0")/launch.sh" torchrun "$GPUS" train.py "$CONFIG" "${@:3}"
