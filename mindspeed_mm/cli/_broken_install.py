"""Explain why `import torch` fails when an installed torch_npu is broken."""

import importlib
from importlib import metadata

_WITHOUT_NPU = "To do without an NPU, run `pip uninstall torch_npu`."


def import_torch() -> None:
    try:
        importlib.import_module("torch")
    except RuntimeError as error:
        if "torch_npu" not in str(error):
            raise
        raise ImportError(_explain(error.__cause__ or error)) from error


def _explain(cause: BaseException) -> str:
    ours, theirs = metadata.version("torch"), metadata.version("torch_npu")
    problem = f"`import torch` fails, because it loads torch_npu {theirs}"
    if "Two accelerators" in str(cause):
        release = ours.partition("+")[0]
        return (
            f"{problem}, which needs a CPU build of torch, and torch {ours} is built for a GPU. "
            f"Run `pip install --force-reinstall --no-deps torch=={release} --index-url "
            f"https://download.pytorch.org/whl/cpu`. {_WITHOUT_NPU}"
        )
    reason = str(cause).strip().partition("\n")[0].rstrip(".")
    return (
        f"{problem}: {reason}. Check that CANN's set_env.sh was sourced in this shell, and that "
        f"torch_npu is the one for torch {ours}. {_WITHOUT_NPU}"
    )
