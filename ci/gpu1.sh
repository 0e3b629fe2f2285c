#!/usr/bin/env bash
# A few minutes on one CUDA GPU, in the runner's own environment or that of $PYTHON.
# Every step runs even if an earlier one fails, since the GPU may be hard to get again.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
status=0
step() { echo "== $*"; "$python" "$@" || status=1; }

"$python" -m mindspeed_mm.cli doctor --device cuda --ranks 1 || exit 1

# Kernel parity
step -m pytest tests/backends -q -k "cuda and not stand-in"
step -m mindspeed_mm.cli verify --device cuda

# Four ranks that share the GPU
step -m mindspeed_mm.cli verify --device cuda --distributed-backend gloo --tp 2 --cp 2

step ci/time_kernels.py --device cuda
exit $status
