#!/usr/bin/env bash
# For a runner with 8 Ascend NPUs, whose environment has matching versions of torch and torch_npu.
set -eo pipefail

source "${ASCEND_SET_ENV:-/usr/local/Ascend/ascend-toolkit/set_env.sh}"
npu-smi info
exec "$(dirname "$0")/accelerators.sh" npu
