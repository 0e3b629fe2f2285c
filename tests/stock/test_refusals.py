"""What cannot be exact on sharded tensors is refused on all ranks, and its remedy is exact."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mindspeed_mm import stock
from mindspeed_mm.testing import run_ranks
from tests.stock.block import assert_equal, averaged, gradients, noise, sharded

SHAPES = [(2, 7, 4), (2, 2, 4)]  # with the second, one rank holds nothing


def on_three_ranks(check):
    """Make a test of a function that takes the input's shape."""
    return lambda: run_ranks(lambda _: [check(shape) for shape in SHAPES], cp=3) and None


def assert_refused(function, shape, message, error=stock.ShardingError):
    with pytest.raises(error, match=message):
        sharded(function)(noise(*shape).requires_grad_())


def assert_exact(function, shape):
    ours, theirs = (noise(*shape).requires_grad_() for _ in range(2))
    actual, expected = sharded(function)(ours), function(theirs)
    assert_equal(actual, expected)
    assert_equal(averaged(gradients([actual], [ours])), gradients([expected], [theirs]))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.pow(3)

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class ReversedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


@on_three_ranks
def test_an_autograd_function_is_refused_with_the_operator_and_its_line(shape):
    line = f"{re.escape(__file__)}:{Cube.forward.__code__.co_firstlineno + 3}"
    assert_refused(Cube.apply, shape, f"pow at {line} .* function Cube.*stock.replicate")
    assert_refused(ReversedGradient.apply, shape, "view_as at .* ReversedGradient")
    assert_refused(partial(checkpoint, torch.sin, use_reentrant=True), shape, "use_reentrant=False")


@on_three_ranks
def test_an_autograd_function_is_exact_without_gradients_or_on_a_replicated_tensor(shape):
    with torch.no_grad():
        assert_exact(Cube.apply, shape)
    assert_exact(lambda x: Cube.apply(stock.replicate(x)) * x, shape)
    assert_exact(lambda x: Cube.apply(x[:, 0]), shape)


@on_three_ranks
def test_an_autograd_function_cannot_lose_the_gradient_of_a_gathered_view(shape):
    assert_refused(lambda x: ReversedGradient.apply(x[:, 0]), shape, "ReversedGradient")
    assert_exact(lambda x: ReversedGradient.apply(stock.replicate(x[:, 0])), shape)


@on_three_ranks
def test_raw_memory_is_refused(shape):
    for function in (
        lambda x: x.data_ptr(),
        lambda x: x[:, 0].data_ptr(),
        lambda x: x.stride(),
        lambda x: x.stride(0),
        lambda x: x.untyped_storage(),
        lambda x: x.as_strided((2,), (1,)),
        lambda x: torch.from_dlpack(x.detach()),
        lambda x: np.from_dlpack(x.detach()),
    ):
        assert_refused(function, shape, "test_refusals.py.* works on the memory")


@on_three_ranks
def test_numpy_gets_the_full_tensor_but_cannot_edit_it(shape):
    assert_exact(lambda x: x * torch.tensor(x.detach().numpy()), shape)
    assert_exact(lambda x: x * torch.tensor(np.asarray(x.detach())), shape)
    assert_exact(lambda x: x * torch.tensor(x.tolist(), dtype=x.dtype), shape)
    assert_refused(lambda x: x.detach().numpy().fill(0), shape, "read-only", ValueError)
    assert_refused(lambda x: x.detach()[:, 0].numpy().fill(0), shape, "read-only", ValueError)


@on_three_ranks
def test_code_that_bypasses_python_is_refused(shape):
    script = torch.jit.CompilationUnit("def centred(x):\n    return x - x.mean(1, keepdim=True)\n")
    assert_refused(lambda x: torch.tensor(x), shape, "from C\\+\\+ or TorchScript")
    assert_refused(script.centred, shape, "TorchScript", RuntimeError)  # its interpreter wraps ours
    assert_exact(lambda x: script.centred(stock.replicate(x)), shape)


@on_three_ranks
def test_changes_to_autograd_or_to_the_shape_are_refused(shape):
    assert_refused(lambda x: torch.autograd.grad(x.sum(), x), shape, "grad at .* autograd knows")
    assert_refused(lambda x: setattr(x, "data", x * 2), shape, "data at .* autograd knows")
    assert_refused(lambda x: x.sin().unsqueeze_(0), shape, "unsqueeze_ at .* out-of-place")


def read_after_edit(view, edits_view, x):
    x = x.clone()
    edited, read = (view(x), x) if edits_view else (x, view(x))
    edited.mul_(2)
    return read + 1


@on_three_ranks
def test_an_edit_reaches_the_other_views_or_they_are_refused(shape):
    for edits_view in (False, True):
        for view in (lambda x: x[:, 1:].mT, lambda x: x.unflatten(2, (2, 2))):
            assert_exact(partial(read_after_edit, view, edits_view), shape)
        for view in (lambda x: x[:, ::2], lambda x: x[:, 0], lambda x: x.flatten()):
            assert_refused(partial(read_after_edit, view, edits_view), shape, "add at .* be lost")
    assert_refused(lambda x: x[:, ::2].mul_(2), shape, "mul_ at .* view of a block's input")


@on_three_ranks
def test_a_copy_on_one_device_is_not_taken_for_the_gathered_view_itself(shape):
    for copy in (torch.Tensor.contiguous, torch.flatten):

        def edited(x, copy=copy):
            first = x.clone()[:, 0]
            copy(first).mul_(2)
            return first

        assert_refused(edited, shape, "be lost")


@on_three_ranks
def test_an_edit_of_a_copy_spoils_no_saved_tensor_on_a_rank_with_one_position(shape):
    def edited(x):
        x = x.sin()
        return x.cos().mT + x.mT.contiguous().mul_(2)

    assert_exact(edited, shape)


@on_three_ranks
def test_a_hook_sees_the_gradient_of_one_device(shape):
    def hooked(hook, view, x):
        y = view(x.sin())
        y.register_hook(hook)
        return y.exp()

    for hook in (lambda g: g.clamp(-0.5, 0.5), lambda g: g / g.norm(), lambda g: None):
        assert_exact(partial(hooked, hook, lambda y: y), shape)
        assert_exact(lambda x, hook=hook: hooked(hook, lambda y: y[:, :1], x) * x, shape)
        assert_exact(lambda x, hook=hook: hooked(hook, lambda y: y[:, 0], x)[:, None] * x, shape)


@on_three_ranks
def test_a_retained_gradient_is_that_of_one_device(shape):
    kept = []

    def retaining(x):
        kept.append(y := x.sin())
        y.retain_grad()
        return y.exp()

    assert_exact(retaining, shape)
    assert_equal(stock.replicate(kept[0].grad), kept[1].grad)


@on_three_ranks
def test_one_rank_can_print_alone(shape):
    def printing(x):
        if torch.distributed.get_rank() == 1 and type(x) is not torch.Tensor:
            assert all(str(list(shape)) in text for text in (repr(x), str(x), f"{x}"))
        return x.sin()

    assert_exact(printing, shape)


@on_three_ranks
def test_a_bad_shape_raises_on_all_ranks(shape):
    for function in (
        lambda x: x.view(5, -1),
        lambda x: x + noise(3, 4),  # as long as the first rank's slice
        lambda x: x + noise(5),
        lambda x: x[:, 7],
        lambda x: x.narrow(1, 1, 7),
        lambda x: x.split([3, 3], 1),
        lambda x: x.expand(2, 3, 4),
        lambda x: x.sum(3),
        lambda x: x @ noise(5, 2),
        lambda x: torch.cat([x, noise(2, 3, 4)], 2),
        lambda x: torch.cat([x, noise(2, 3, 5)], 1),
        lambda x: torch.conv1d(x.mT, noise(2, 4, 9)),
        lambda x: torch.conv1d(x.mT, noise(2, 3, 1)),
    ):
        with pytest.raises((RuntimeError, IndexError)) as expected:
            function(noise(*shape))
        assert_refused(function, shape, None, expected.type)
