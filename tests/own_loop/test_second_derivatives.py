"""Derivatives beyond one backward pass are right, or are refused on every rank with a remedy."""

import copy
import gc
import warnings
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, functional, grad

from mindspeed_mm import backends
from mindspeed_mm.backends import AttentionMask, FallbackWarning, plain_operators
from mindspeed_mm.backends import _fallback as fallback
from mindspeed_mm.models.common.communications import (
    gather_forward_split_backward,
    split_forward_gather_backward,
)
from mindspeed_mm.models.common.normalize import FP32LayerNorm, LayerNorm, RMSNorm
from mindspeed_mm.models.common.vocabulary import vocab_parallel_cross_entropy
from mindspeed_mm.parallel import ParallelContext, Partition, Schedule, recompute
from mindspeed_mm.testing import run_ranks
from tests.own_loop.written_out_block import (
    FLOAT64,
    HEAD_GROUPS,
    OVERLAP,
    REGATHER,
    RING,
    Twins,
    close,
)
from tests.reference import attention_written_out
from tests.stand_ins import stand_in

refused = partial(pytest.raises, RuntimeError, match=r"second derivative.*plain_operators\(\)")

EVERYTHING = Schedule(overlap=True, recompute_head_groups=True, keep_gathered_input=False)
PACKED = {"cu_seqlens": [0, 4, 9]}


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


CASES = [
    pytest.param({}, {}, id="one-kernel"),
    pytest.param({}, PACKED, id="packed"),
    pytest.param({}, {"recomputes": True}, id="recompute"),
    pytest.param(RING, {"causal": True}, id="ring"),
    pytest.param({"tp": 2, "schedule": OVERLAP}, {"num_key_value_heads": 1}, id="tp-overlap"),
    pytest.param({"cp": 2, "schedule": HEAD_GROUPS}, PACKED, id="ulysses-head-groups"),
    slow({"tp": 2}, PACKED, id="tp"),
    slow({"tp": 2, "sequence_parallel": False}, {}, id="tp-whole-tokens"),
    slow({"tp": 2, "schedule": REGATHER}, {"recomputes": True}, id="tp-regather"),
    slow({"tp": 2, "schedule": EVERYTHING}, {"tile_tokens": 6}, id="tp-everything"),
    slow({"tp": 2, "schedule": OVERLAP}, {"length": 1}, id="tp-empty-rank"),
    slow({"cp": 2, "schedule": OVERLAP}, {"recomputes": True}, id="ulysses-overlap"),
    slow({"cp": 2}, {"num_key_value_heads": 1}, id="ulysses-shared-head"),
    slow(RING, {"recomputes": True} | PACKED, id="ring-recompute"),
    slow(RING, {"length": 1}, id="ring-empty-rank"),
    slow(RING | {"tp": 2, "schedule": OVERLAP}, {"causal": True}, id="tp-ring"),
]


class Problem(Twins):
    """The twins with rotary positions, as functions of the tokens alone."""

    def __init__(self, parallel, recomputes=False, cu_seqlens=None, **options):
        super().__init__(parallel, **options)
        self.x, self.upstream, self.direction = self.draw(), self.draw(), self.draw()
        self.theirs = partial(self.plain, table=self.table(), cu_seqlens=cu_seqlens)
        self.on_local = partial(
            partial(recompute, self.block) if recomputes else self.block,
            rotary_pos_emb=self.split(self.table(), "cp"),
            cu_seqlens=cu_seqlens,
            partition=self.partition,
        )

    def ours(self, x):
        return self.gather(self.on_local(self.split(x)))

    def loss(self, function, x):
        return (function(x).sin() * self.upstream).sum()

    def mean_of_terms(self, term):
        """Return the gradient of a whole input, of which each rank has a term."""
        ranks = self.parallel.groups.stage
        return gather_forward_split_backward(term[None], ranks.process_group, 0, "up").mean(0)

    def penalty(self, loss, x, of_terms=lambda term: term):
        (slope,) = grad(loss, x, create_graph=True)
        return loss + of_terms(slope).square().sum()


def run(check, layout, options, fallbacks="error"):
    def on_each_rank(parallel):
        with warnings.catch_warnings():
            warnings.simplefilter(fallbacks, FallbackWarning)
            check(Problem(parallel, **options))

    run_ranks(on_each_rank, **layout, **FLOAT64)


@pytest.mark.parametrize(("layout", "options"), CASES)
def test_fused_kernels_refuse_a_second_derivative_by_every_route(layout, options):
    def check(p):
        x, parameters = p.x.requires_grad_(), list(p.block.parameters())
        loss = partial(p.loss, p.ours)
        routes = [
            lambda: grad(p.penalty(loss(x), x), parameters),
            lambda: grad(p.penalty(p.ours(x).sum(), x), x),
            lambda: p.penalty(loss(x), x).backward(),
            lambda: p.penalty(loss(x), x).backward(inputs=[p.block.attn.proj_v.weight]),
            lambda: functional.jvp(p.ours, x, p.direction),
            lambda: functional.hvp(loss, x, p.direction),
            lambda: functional.hessian(loss, x),
        ]
        for route in routes:
            with refused():
                route()

    run(check, layout, options)


@pytest.mark.parametrize(("layout", "options"), CASES)
def test_plain_operators_give_the_second_derivatives_of_plain_torch(layout, options):
    def check(p):
        x = p.x.requires_grad_()
        ours, theirs = partial(p.loss, p.ours), partial(p.loss, p.theirs)
        with plain_operators():
            loss = ours(x)
        p.penalty(loss, x, p.mean_of_terms).backward()
        p.penalty(theirs(x), x).backward()
        p.assert_same_gradients()
        with plain_operators():
            close(*(functional.jvp(f, x, p.direction) for f in (p.ours, p.theirs)))
            _, term = functional.hvp(ours, x, p.direction)
        close(p.mean_of_terms(term), functional.hvp(theirs, x, p.direction)[1])

    run(check, layout, options)


@pytest.mark.parametrize(("layout", "options"), CASES)
def test_a_graph_of_the_gradient_that_is_not_differentiated(layout, options):
    def check(p):
        x = p.x.requires_grad_()
        ours, theirs = p.loss(p.ours, x), p.loss(p.theirs, x)
        term, expected = (grad(loss, x, create_graph=True)[0] for loss in (ours, theirs))
        close(p.mean_of_terms(term), expected)
        (ours + theirs).backward()
        p.assert_same_gradients()

    run(check, layout, options)


@pytest.mark.parametrize(("layout", "options"), CASES)
def test_forward_mode_gives_the_tangent_and_leaves_backward_intact(layout, options):
    def check(p):
        with forward_ad.dual_level():
            x = forward_ad.make_dual(p.x, p.direction)
            duals = [tuple(forward_ad.unpack_dual(f(x))) for f in (p.ours, p.theirs)]
        close(*duals)
        torch.autograd.backward([primal for primal, _ in duals], [p.upstream] * 2)
        p.assert_same_gradients()

    run(check, layout, options, fallbacks="ignore")


@pytest.mark.parametrize(("layout", "options"), CASES)
def test_torch_func(layout, options):
    def check(p):
        func, functions = torch.func, (p.ours, p.theirs)
        tangents = [func.jvp(f, (p.x,), (p.direction,))[1] for f in functions]
        close(*tangents)
        torch.autograd.backward(tangents, [p.upstream] * 2)
        p.assert_same_gradients()
        close(*(func.vmap(f)(torch.stack([p.x, p.direction])) for f in functions))
        slopes = [func.grad(partial(p.loss, f)) for f in functions]
        term, expected = (func.jvp(slope, (p.x,), (p.direction,))[1] for slope in slopes)
        close(p.mean_of_terms(term), expected)
        term, _ = (func.vjp(slope, p.x)[1](p.direction)[0] for slope in slopes)
        close(p.mean_of_terms(term), expected)

    run(check, layout, options, fallbacks="ignore")


@pytest.mark.parametrize("options", [{}, {"num_key_value_heads": 1}])
def test_products_with_a_direction_in_the_sharded_weights(options):
    def check(p):
        directions = {name: torch.randn_like(weight) for name, weight in p.weights.items()}
        holder = copy.deepcopy(p.block)
        holder.load_state_dict(directions)
        local = tuple(weight.detach() for weight in holder.parameters())
        names = [name for name, _ in p.block.named_parameters()]

        def ours(*weights):
            by_name = dict(zip(names, weights, strict=True))
            return p.gather(torch.func.functional_call(p.block, by_name, p.split(p.x)))

        def theirs(*weights):
            return p.plain(p.x, weights=dict(zip(names, weights, strict=True)))

        tangents = []
        for function, weights, direction in (
            (ours, tuple(p.block.parameters()), local),
            (theirs, tuple(map(p.weights.get, names)), tuple(map(directions.get, names))),
        ):
            with plain_operators():
                tangents.append(functional.jvp(function, weights, direction)[1])
                close(torch.func.jvp(function, weights, direction)[1], tangents[-1])
                loss = function(*weights).sin().sum()
            torch.autograd.backward(grad(loss, weights, create_graph=True), direction)
        close(*tangents)
        p.assert_same_gradients()

    run(check, {"tp": 2}, options)


def test_plain_operators_on_one_rank_alone_raise_on_all():
    def check(p):
        with plain_operators(p.parallel.cp_rank == 0), pytest.raises(ValueError, match="plain_op"):
            p.block(p.split(p.x))

    run(check, RING, {})


@pytest.mark.parametrize("build", [FP32LayerNorm, LayerNorm, RMSNorm])
def test_the_gradient_of_a_norms_tangent(build):
    norm, (x, direction) = build(5).double(), torch.randn(2, 3, 5, dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda x: torch.func.jvp(norm, (x,), (direction,))[1], x.requires_grad_()
    )


def test_a_transform_warns_of_its_memory_unless_plain_operators_were_asked_for(monkeypatch):
    monkeypatch.setattr(fallback, "_reported", set())
    q, k, v = torch.randn(3, 5, 1, 2, 4, dtype=torch.float64)
    mask = AttentionMask(segments=((0, 2, 5), (0, 2, 5)))

    def hessian(attention):
        return torch.func.hessian(lambda q: attention(q, k, v, mask).sin().sum())(q)

    with warnings.catch_warnings(), plain_operators():
        warnings.simplefilter("error", FallbackWarning)
        close(hessian(backends.attention), hessian(attention_written_out))
    with pytest.warns(FallbackWarning, match="torch.func"):
        close(hessian(backends.attention), hessian(attention_written_out))


@pytest.mark.parametrize(
    ("device", "variant", "dtype"),
    [
        ("npu", {}, torch.float32),
        ("cuda", {}, torch.float32),
        ("cuda", {}, torch.bfloat16),
        ("cuda", {"capability": (9, 0)}, torch.bfloat16),
    ],
)
def test_each_devices_attention_kernel_refuses_and_can_be_switched_off(device, variant, dtype):
    q, k, v = torch.randn(3, 6, 1, 2, 8, dtype=dtype)
    with stand_in(device, **variant) as calls:
        with refused():
            functional.jvp(lambda q: backends.attention(q, k, v), q, v)
        calls.clear()
        with plain_operators():
            _, actual = functional.jvp(lambda q: backends.attention(q, k, v), q, v)
    _, expected = functional.jvp(lambda q: attention_written_out(q, k, v), q, v)
    assert not calls
    torch.testing.assert_close(actual, expected.to(dtype))


@pytest.mark.parametrize("size", [7, 1])
def test_the_loss_over_a_sharded_vocabulary(size):
    def check(parallel):
        logits, direction = torch.randn(2, 5, size, dtype=torch.float64)
        labels = torch.randint(size, (5,))
        labels[2] = -100
        columns = Partition.balanced(size, 2).span(parallel.tp_rank)

        def ours(logits):
            return vocab_parallel_cross_entropy(logits, labels, size).square().sum()

        def theirs(logits):
            return F.cross_entropy(logits, labels, reduction="none").square().sum()

        local = columns.of(logits, 1), columns.of(direction, 1)
        expected = functional.vhp(theirs, logits, direction)[1]
        close(functional.vhp(ours, *local)[1] / 2, columns.of(expected, 1))
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(ours(forward_ad.make_dual(*local))).tangent
        close(tangent, functional.jvp(theirs, logits, direction)[1])

    run_ranks(check, tp=2, **FLOAT64)


@pytest.mark.parametrize("scales", [("down", "up"), (None, None)])
def test_ported_collectives_scale_a_second_derivative_like_the_first(scales):
    def check(parallel):
        x, direction = torch.randn(2, 5, 3, dtype=torch.float64)
        group = parallel.groups.cp.process_group

        def ours(x):
            chunk = split_forward_gather_backward(x, group, 0, scales[0]).sin()
            return (
                gather_forward_split_backward(chunk, group, 0, scales[1]).cumsum(0).square().sum()
            )

        def theirs(x):
            return x.sin().cumsum(0).square().sum()

        for product in (functional.jvp, functional.vhp):
            close(product(ours, x, direction), product(theirs, x, direction))

    run_ranks(check, cp=2, **FLOAT64)


def test_a_graph_of_the_gradient_is_freed_though_the_weights_were_not_asked_for():
    def check(p):
        out = p.ours(p.x.requires_grad_()).sin()
        marker = out.grad_fn.metadata["marker"] = set()
        grad(out.square().sum(), p.x, create_graph=True)
        alive = weakref.ref(marker)
        del out, marker
        gc.collect()
        assert alive() is None

    run(check, {"tp": 2, "schedule": OVERLAP}, {})


@pytest.mark.parametrize("layout", [{"cp": 2}, {"tp": 2}])
def test_a_second_backward_through_collectives_needs_no_retained_graph(layout):
    def check(parallel: ParallelContext):
        x, first, second = torch.randn(3, 5, 3, dtype=torch.float64)
        local = parallel.split_sequence(x, 0).requires_grad_()
        whole = parallel.gather_sequence(local, 0)
        whole.backward(first)
        whole.backward(second)
        close(local.grad, 2 * parallel.split_sequence(first + second, 0))

    run_ranks(check, **layout, **FLOAT64)
