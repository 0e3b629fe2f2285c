"""Build a stock model beside its untouched copy, and compare the two."""

import warnings
from contextlib import contextmanager

import torch

from mindspeed_mm import checkpoint, parallelize, stock
from mindspeed_mm.testing.comparing.locations import Location
from mindspeed_mm.testing.comparing.parity import parity_tolerance
from mindspeed_mm.testing.comparing.tensors import (
    assert_no_complaints,
    compare,
    gradient_scales,
    typical_size,
)
from tests.stock import diffusers_transformers, diffusers_vaes, transformers_models

CASES = diffusers_transformers.CASES | diffusers_vaes.CASES | transformers_models.CASES
LLAMA, WAN = "LlamaForCausalLM", "WanTransformer3DModel"
LIBRARIES = (
    "diffusers.models.transformers.transformer_wan",
    "transformers.models.llama.modeling_llama",
)


def built(name, seed=0):
    torch.manual_seed(seed)
    return CASES[name].build().train()


def pair(name):
    """Return a parallelized model and its untouched copy."""
    return parallelize(built(name)), built(name)


def batch(name, seed=1):
    torch.manual_seed(seed)
    return CASES[name].inputs() | ({"use_cache": False} if "CausalLM" in name else {})


def noisy_loss(output):
    """Return a loss that gives each output a random upstream gradient, and those outputs."""
    values = [output] if torch.is_tensor(output) else output.values()
    tensors = stock.replicate([x for x in values if torch.is_tensor(x)])
    generator = torch.Generator().manual_seed(3)
    return sum((x * torch.randn(x.shape, generator=generator)).sum() for x in tensors), tensors


def backward(model, inputs):
    loss, outputs = noisy_loss(model(**inputs))
    loss.backward()
    return outputs


def assert_same(actual, expected):
    """Compare lists of tensors, at the kit's tolerance for their dtype."""
    differences = [
        compare(f"tensor {i}", x, wanted, parity_tolerance([wanted.dtype]))
        for i, (x, wanted) in enumerate(zip(actual, expected, strict=True))
    ]
    assert_no_complaints("The tensors differ.", differences)


def assert_same_gradients(parallel, model, untouched, dtype=torch.float32):
    parallel.reduce_gradients(model)
    found = checkpoint.full_gradients(model)
    wanted = {
        Location.of_member("parameter gradient", name): (found[name], x.grad)
        for name, x in untouched.named_parameters()
        if x.grad is not None
    }
    assert wanted
    scales = gradient_scales({at: typical_size(x) for at, (_, x) in wanted.items()})
    differences = [
        compare(str(at), *both, parity_tolerance([dtype]), scale=scales.get(at))
        for at, both in wanted.items()
    ]
    assert_no_complaints("The gradients differ.", differences)


def assert_same_pass(parallel, model, untouched, inputs):
    assert_same(backward(model, inputs), backward(untouched, inputs))
    assert_same_gradients(parallel, model, untouched)


def assert_runs_sharded(model, inputs):
    summary = stock.report(model, **inputs)
    assert summary.sent_bytes and not summary.gathers_in_blocks, summary
    return summary


@contextmanager
def recorded_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


@contextmanager
def no_warning():
    with recorded_warnings() as caught:
        yield
    assert not caught, [str(each.message) for each in caught]
