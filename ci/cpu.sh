#!/usr/bin/env bash
# Everything that needs no accelerator, in a .venv of pinned versions.
set -euo pipefail
cd "$(dirname "$0")/.."

make test
make test-slow
make demo
