#!/usr/bin/env bash
# For one CUDA GPU, which several ranks share over gloo. It installs nothing.
set -euo pipefail
device=cuda
# shellcheck source=ci/steps.sh
source "$(dirname "$0")/steps.sh"

"$python" -m mindspeed_mm.cli doctor --ranks 1

verify one-device
verify shared --distributed-backend gloo --tp 2 --cp 2 --ep 4
parity_tests
step time-kernels "$python" ci/time_kernels.py --device cuda
finish
