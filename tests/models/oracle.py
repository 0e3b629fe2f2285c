"""Hold a model family to the transformers or diffusers class that it stands in for."""

import contextlib
import copy
import math
import statistics
import sys

import pytest
import skimage.data
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only

from mindspeed_mm.backends import select_device
from mindspeed_mm.checkpoint import full_gradients
from mindspeed_mm.checkpoint.file_keys import file_keys, literal_key
from mindspeed_mm.models import from_pretrained
from mindspeed_mm.parallel import ParallelContext, Schedule
from mindspeed_mm.parallel.parameters.shard import named_shards
from mindspeed_mm.testing import run_ranks
from mindspeed_mm.testing.comparing.tensors import assert_no_complaints, compare, typical_size

LAYOUTS = {
    "one_device": {},
    "tp2_cp2": {"tp": 2, "cp": 2},
    "cp3": {"cp": 3},
    "ring3": {"cp": 3, "context_parallel_algo": "megatron_cp_algo"},
    "hybrid4": {
        "cp": 4,
        "context_parallel_algo": "hybrid_cp_algo",
        "ulysses_degree_in_cp": 2,
        "schedule": Schedule(overlap=True),
    },
}
layouts = pytest.mark.parametrize(
    "layout",
    [pytest.param(each, id=name, marks=pytest.mark.device) for name, each in LAYOUTS.items()],
)

TOLERANCE = 1e-4
FLOAT64_TOLERANCE = 1e-10
PRETRAINED_TOLERANCE = 1e-3
MAX_NORM = 0.5
# Inputs that may be floats, but that nobody differentiates by.
CONSTANTS = ("mask", "_ids", "labels", "timestep", "guidance", "_ts")


class OnlyFloat64(TorchFunctionMode):
    """Turns each request for float32 into float64. transformers makes many, even in float64."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        func = torch.Tensor.double if func is torch.Tensor.float else func
        args, kwargs = tree_map(
            lambda x: torch.float64 if x is torch.float32 else x, (args, kwargs or {})
        )
        return func(*args, **kwargs)


class Oracle:
    """A tiny model with all weights random, and the folder that its own library saved it in."""

    precision, tolerance = contextlib.nullcontext, TOLERANCE

    @classmethod
    def in_float64(cls, build, tmp_path_factory):
        """Return the oracle of `build()` for `assert_matches` and `assert_step_matches`."""
        with OnlyFloat64():
            model = build().double()
        oracle = cls(model, tmp_path_factory)
        oracle.precision, oracle.tolerance = OnlyFloat64, FLOAT64_TOLERANCE
        return oracle

    def __init__(self, model, tmp_path_factory):
        self.model = randomise(model).eval()
        self.folder = tmp_path_factory.mktemp(type(model).__name__)
        model.save_pretrained(self.folder)

    def load(self, **options):
        """Return our model, on one device."""
        return from_pretrained(self.folder, parallel=ParallelContext.single_device(), **options)

    def assert_matches(self, layout, *, keep=None, **inputs):
        """Compare outputs and all gradients. `keep` marks the positions that are no padding."""
        ours = self.load()
        with torch.no_grad():
            fields = ours(**inputs)._fields
        leaves = _as_leaves(inputs)
        with self.precision():
            outputs = _named_outputs(self.model(**leaves), fields, keep)
        generator = torch.Generator().manual_seed(1)
        upstream = {k: torch.randn(x.shape, generator=generator) for k, x in outputs.items()}
        self.model.zero_grad()
        _objective(outputs, upstream).backward()
        expected = {k: x.detach() for k, x in outputs.items()}
        gradients = _input_gradients(leaves) | self.gradients_by_our_keys(ours)
        wanted = expected, gradients, self.tolerance
        run_in(layout, _compare, self.folder, inputs, keep, upstream, *wanted)

    def assert_step_matches(self, layout, folder, *batches, wrapper=None):
        """Each replica takes one batch. Compare losses, gradients, and a clipped step's export.

        `wrapper` is None, "ddp", "overlap", "fsdp", or "meta" for FSDP before the weights are read,
        with recomputation.
        """
        self.model.zero_grad()
        with self.precision():
            losses = self._losses(batches)
        losses.mean().backward()
        gradients, stepped = self.gradients_by_our_keys(self.load()), copy.deepcopy(self.model)
        for twin, parameter in zip(stepped.parameters(), self.model.parameters(), strict=True):
            twin.grad = _gradient(parameter).clone()
        norm = nn.utils.clip_grad_norm_(stepped.parameters(), MAX_NORM)
        assert norm > MAX_NORM
        torch.optim.SGD(stepped.parameters(), lr=1).step()

        arguments = self.folder, folder, batches, wrapper
        close = {"rtol": self.tolerance, "atol": self.tolerance / 10}
        for replica, *actual in run_ranks(_clipped_step, *arguments, dp=len(batches), **layout):
            actual[-1] = {key: actual[-1][key] for key in gradients}
            torch.testing.assert_close(actual, [losses[replica], norm, gradients], **close)
        again, report = type(self.model).from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()), report
        torch.testing.assert_close(again.state_dict(), stepped.state_dict(), **close)

    def _losses(self, batches):
        """One device would compute the router's loss over the tokens of all batches."""
        outputs = [self.model(**batch) for batch in batches]
        losses = torch.stack([output.loss for output in outputs])
        if outputs[0].get("aux_loss") is None:
            return losses
        text = self.model.config.get_text_config()
        pooled = sys.modules[type(self.model).__module__].load_balancing_loss_func(
            tuple(map(torch.cat, zip(*(each.router_logits for each in outputs), strict=True))),
            text.num_experts,
            text.num_experts_per_tok,
            torch.cat([batch["attention_mask"].flatten() for batch in batches]),
        )
        own = torch.stack([output.aux_loss for output in outputs])
        return losses + text.router_aux_loss_coef * (pooled - own)

    def assert_recomputes(self, **inputs):
        """Each block runs twice under the switch, and the gradients stay the same."""
        model, runs = self.load().train(), []
        blocks = [b for each in model.modules() if isinstance(each, nn.ModuleList) for b in each]
        blocks = [block for block in blocks if hasattr(block, "attn")]
        for block in blocks:
            block.register_forward_pre_hook(lambda block, _: runs.append(block))

        def gradients():
            runs.clear()
            model.zero_grad()
            model(**inputs)[0].square().mean().backward()
            return [_gradient(parameter) for parameter in model.parameters()]

        expected = gradients()
        assert blocks and len(runs) == len(blocks)
        for keep_attention in (False, True):
            model.gradient_checkpointing_enable(keep_attention=keep_attention)
            torch.testing.assert_close(gradients(), expected)
            assert len(runs) == 2 * len(blocks)

    def assert_replicas_may_differ(self, *batches, **layout):
        """Under FSDP, each replica takes one batch. The gradients are those of the mean loss."""
        model = self.load()
        (sum(model(**batch).loss for batch in batches) / len(batches)).backward()
        expected = {key: _gradient(parameter) for key, parameter in model.named_parameters()}
        for actual in run_ranks(_sharded_step, self.folder, batches, dp=len(batches), **layout):
            torch.testing.assert_close({key: actual[key] for key in expected}, expected)

    def gradients_by_our_keys(self, ours):
        theirs = self.model.state_dict(keep_vars=True)
        names = {key: file_keys(ours, key, theirs) for key, _ in ours.named_parameters()}
        return {
            key: torch.cat([_gradient(theirs[literal_key(name)]) for name in names[key]])
            for key in names
        }

    @torch.no_grad()
    def assert_golden(self, golden, name=None, **inputs):
        """Compare the first output with a recording of the oracle's."""

        def oracle():
            return self.model(**inputs)[0]

        golden(self.load()(**inputs)[0], name, reference=oracle, sample=512, tolerance=TOLERANCE)

    @torch.no_grad()
    def assert_round_trip(self, folder, **inputs):
        """Export from TP 2. The oracle's library must load the very weights that it saved."""
        run_ranks(_export, self.folder, folder, tp=2)
        again, report = type(self.model).from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()), report
        # Loaded like the export, since diffusers gives a buffer the dtype that it was built in.
        saved = type(self.model).from_pretrained(self.folder)
        torch.testing.assert_close(again.state_dict(), saved.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(again.eval()(**inputs)[0], self.model(**inputs)[0])


@torch.no_grad()
def randomise(model):
    """Leave no bias or gate at zero and no scale at one, and keep activations near 1."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in sorted(model.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        if not name.endswith("weight"):
            parameter.copy_(0.3 * noise)
        elif parameter.dim() == 1:
            parameter.copy_(1 + 0.2 * noise)
        else:
            parameter.copy_(noise / math.sqrt(parameter[0].numel()))
    return model


@torch.no_grad()
def assert_pretrained_matches(name, oracle, *, keep=None, **inputs):
    """Compare the outputs of real weights in float32, on TP 2 x CP 2."""
    expected = {k: x for k, x in oracle.eval()(**inputs).items() if isinstance(x, torch.Tensor)}
    architecture = type(oracle).__name__
    run_ranks(_compare_pretrained, name, architecture, inputs, keep, expected, tp=2, cp=2)


def photograph():
    """Return Chelsea the cat, by Stefan van der Walt (CC0), as scikit-image ships her."""
    return Image.fromarray(skimage.data.chelsea())


def run_in(layout, function, *args):
    """Call `function(parallel, *args)` on each rank of `layout`; one device is this process."""
    if layout:
        return run_ranks(function, *args, **layout)
    with ParallelContext.single_device(select_device()).as_current() as parallel:
        return [function(parallel, *args)]


def _compare(parallel, folder, inputs, keep, upstream, expected, gradients, tolerance):
    inputs, keep, upstream = tree_map_only(
        torch.Tensor, lambda x: x.to(parallel.device), (inputs, keep, upstream)
    )
    model, leaves = from_pretrained(folder), _as_leaves(inputs)
    result = model(**leaves)
    outputs = _named_outputs(result, result._fields, keep)
    _objective({name: outputs[name] for name in expected}, upstream).backward()
    parallel.reduce_gradients(model)
    actual = _input_gradients(leaves)
    if (group := parallel.groups.stage).size > 1:
        for term in actual.values():
            dist.all_reduce(term.div_(group.size), group=group.process_group)
    actual |= {key: _gradient(p) for key, p in model.state_dict(keep_vars=True).items()}

    differences = [compare(name, outputs[name], x, tolerance) for name, x in expected.items()]
    # Some gradients, such as a key bias's, are zero but for the rounding of larger terms.
    floor = 0.1 * statistics.median(filter(None, map(typical_size, gradients.values())))
    shards = named_shards(model)
    for key, whole in gradients.items():
        mine = shards[key].cut(whole) if key in shards else whole
        scale = max(typical_size(whole), floor)
        differences.append(compare(f"grad of {key}", actual[key], mine, tolerance, scale=scale))
    assert_no_complaints(f"{type(model).__name__} differs from its oracle.", differences)


@torch.no_grad()
def _compare_pretrained(parallel, name, architecture, inputs, keep, expected):
    result = from_pretrained(name, torch.float32, architecture=architecture)(**inputs)
    actual = _named_outputs(result, result._fields, keep)
    expected = _named_outputs(expected, result._fields, keep)
    differences = [compare(k, actual[k], x, PRETRAINED_TOLERANCE) for k, x in expected.items()]
    assert_no_complaints(f"{name} differs from its oracle.", differences)


def _sharded_step(parallel, folder, batches):
    model = from_pretrained(folder)
    parallel.fully_shard(model)
    model(**batches[parallel.dp_rank]).loss.backward()
    parallel.reduce_gradients(model)
    return full_gradients(model)


def _clipped_step(parallel, source, folder, batches, wrapper):
    model = from_pretrained(source, device="meta" if wrapper == "meta" else None)
    if wrapper in ("fsdp", "meta"):
        parallel.fully_shard(model)
    if wrapper == "meta":
        parallel.materialize(model)
        model.gradient_checkpointing_enable()
    called = parallel.ddp(model) if wrapper == "ddp" else model
    loss = called(**batches[parallel.dp_rank]).loss
    with parallel.reducing_gradients(model) if wrapper == "overlap" else contextlib.nullcontext():
        loss.backward()
    parallel.reduce_gradients(model)
    gradients = copy.deepcopy(full_gradients(model))
    norm = parallel.clip_grad_norm_(model, MAX_NORM)
    torch.optim.SGD(model.parameters(), lr=1).step()
    model.save_pretrained(folder)
    return parallel.dp_rank, loss.detach(), norm, gradients


def _export(parallel, source, folder):
    from_pretrained(source).save_pretrained(folder)


def _named_outputs(output, fields, keep):
    """Return the tensors called `fields`. Element 0 counts whatever its library calls it."""
    named = output._asdict() if hasattr(output, "_asdict") else dict(output)
    chosen = {name: named.get(name) for name in fields} | {fields[0]: next(iter(named.values()))}
    return {
        name: x[keep] if keep is not None and x.shape[: keep.dim()] == keep.shape else x
        for name, x in chosen.items()
        if isinstance(x, torch.Tensor) and x.is_floating_point()
    }


def _objective(outputs, upstream):
    return sum((x * upstream[name]).sum() for name, x in outputs.items())


def _as_leaves(inputs):
    def is_variable(name, x):
        is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
        return is_float and not name.endswith(CONSTANTS)

    return {k: x.clone().requires_grad_() if is_variable(k, x) else x for k, x in inputs.items()}


def _input_gradients(leaves):
    variables = {k: x for k, x in leaves.items() if getattr(x, "requires_grad", False)}
    return {f"input {name}": _gradient(x) for name, x in variables.items()}


def _gradient(x):
    return torch.zeros_like(x) if x.grad is None else x.grad
