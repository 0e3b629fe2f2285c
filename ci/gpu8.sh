#!/usr/bin/env bash
# For a runner with 8 CUDA GPUs, whose environment has a CUDA build of torch.
set -euo pipefail

nvidia-smi
exec "$(dirname "$0")/accelerators.sh" cuda
