#!/usr/bin/env bash
# The steps on 8 ranks: accelerators.sh cuda|npu, or cpu for a rehearsal.
set -euo pipefail
device=${1:?usage: accelerators.sh cuda|npu|cpu}
# shellcheck source=ci/steps.sh
source "$(dirname "$0")/steps.sh"

# Without a torch, pip would choose one that knows nothing of the runner's drivers.
"$python" -c 'import torch'
make install PYTHON="$python"
"$python" -m mindspeed_mm.cli doctor --ranks 8

verify tp2-cp4 --tp 2 --cp 4 --ep 8
verify tp8 --tp 8 --ep 2 --dtype bfloat16
verify ring --tp 2 --cp 4 --context-parallel-algo megatron_cp_algo --dtype bfloat16
verify hybrid --cp 8 --context-parallel-algo hybrid_cp_algo --ulysses-degree-in-cp 2 \
    --dtype bfloat16
launcher="-m torch.distributed.run --nproc-per-node 8 --local-addr 127.0.0.1
    --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0" \
    verify torchrun --tp 2 --cp 2 --ep 8 --dtype float32
parity_tests
finish
