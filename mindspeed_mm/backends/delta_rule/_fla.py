"""The rule by flash-linear-attention's Triton kernels, on CUDA."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import warnings
from types import ModuleType

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from mindspeed_mm.backends import cuda
from mindspeed_mm.backends.derivatives import first_order_only, may_fuse
from mindspeed_mm.backends.devices import type_of
from mindspeed_mm.backends.kernel import HALF_DTYPES, packed_bounds
from mindspeed_mm.backends.registry import BACKENDS
from mindspeed_mm.backends.tracing import constant, has_values

from ._tokens import Tokens

# The kernels swallow keywords that they do not know, so an older release may be silently wrong.
OLDEST = "0.6.2"
_WIDEST_KEY = 256


def takes(tokens: Tokens) -> bool:
    """Say whether the kernels apply. They cannot be traced, and float32 would be TF32 in them."""
    v, key_width = tokens.v, tokens.k.shape[3]
    if BACKENDS.get(type_of(v.device)) is not cuda or not (has_values(v) and may_fuse()):
        return False
    fits = key_width <= _WIDEST_KEY and key_width % 2 == v.shape[3] % 2 == 0
    return fits and v.dtype in HALF_DTYPES and _kernels() is not None


@functools.cache
def _kernels() -> ModuleType | None:
    if importlib.util.find_spec("fla") is None:
        return None
    try:
        version = importlib.import_module("fla").__version__
        if TorchVersion(version) >= OLDEST:
            return importlib.import_module("fla.ops.gated_delta_rule")
        problem = f"its version {version} is older than {OLDEST}"
    except (AttributeError, ImportError, OSError, RuntimeError) as error:
        problem = f"it fails to load ({error})"
    warnings.warn(
        f"The delta rule does not use flash-linear-attention, because {problem}. The result is the "
        f"same, but slower. Install fla-core>={OLDEST}.",
        stacklevel=2,
    )
    return None


def run(
    tokens: Tokens, bounds: tuple[int, ...] | None, state: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    kernels, (length, batch) = _kernels(), tokens.v.shape[:2]
    assert kernels is not None
    inputs, documents = [x.transpose(0, 1) for x in tokens], {}
    if bounds is not None:  # it takes documents only in a batch of one
        inputs = [x.flatten(0, 1)[None] for x in inputs]
        documents = {
            "cu_seqlens": constant(_borders, tokens.v, bounds, batch),
            "cu_seqlens_cpu": _borders_on_host(bounds, batch),
        }
    decodes = length == 1 and bounds is None and not torch.is_grad_enabled()  # it has no backward
    kernel = kernels.fused_recurrent_gated_delta_rule if decodes else kernels.chunk_gated_delta_rule
    q, k, v, log_decay, beta = inputs
    out, state = kernel(
        q,
        k,
        v,
        g=log_decay,
        beta=beta,
        initial_state=state,
        output_final_state=state is not None,
        use_qk_l2norm_in_kernel=True,
        **documents,
    )
    return first_order_only(out).view(batch, length, *out.shape[2:]).transpose(0, 1), state


def _borders(bounds: tuple[int, ...], batch: int, device: torch.device) -> Tensor:
    """Return the borders of the documents that have tokens, with the samples laid end to end."""
    return torch.tensor(sorted(set(packed_bounds(bounds, batch))), device=device)


@functools.lru_cache(maxsize=64)
def _borders_on_host(bounds: tuple[int, ...], batch: int) -> Tensor:
    """The kernels keep their plan of the chunks for as long as they get the same tensor objects."""
    return _borders(bounds, batch, torch.device("cpu"))
