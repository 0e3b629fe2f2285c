#!/usr/bin/env bash
# What the 8-GPU and 8-NPU runners share: accelerators.sh cuda|npu
# It uses the runner's own environment, or the interpreter in $PYTHON.
set -euo pipefail
cd "$(dirname "$0")/.."
device=${1:?usage: accelerators.sh cuda|npu}
python=${PYTHON:-python3}
cli=("$python" -m mindspeed_mm.cli)

make install PYTHON="$python"

# The device is named, so that a runner that has lost its devices fails instead of using the CPU.
"${cli[@]}" doctor --device "$device" --ranks 8
"${cli[@]}" verify --device "$device" --tp 2 --cp 4
"${cli[@]}" verify --device "$device" --tp 8
"${cli[@]}" verify --device "$device" --tp 2 --cp 4 --context-parallel-algo megatron_cp_algo
"${cli[@]}" verify --device "$device" --cp 8 --context-parallel-algo hybrid_cp_algo \
    --ulysses-degree-in-cp 2
"$python" -m torch.distributed.run --standalone --nproc-per-node 8 -m mindspeed_mm.cli \
    verify --device "$device" --tp 2 --cp 2

make test PYTHON="$python"
MINDSPEED_MM_DEVICE=$device "$python" -m pytest tests/test_reference_case.py
make demo PYTHON="$python"
