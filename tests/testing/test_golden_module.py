"""`golden.module` on the kinds of module that users write."""

import dataclasses
import functools
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from mindspeed_mm.models.common.dropout import Dropout
from mindspeed_mm.models.common.hooks import is_untouched
from mindspeed_mm.models.common.linear import ColumnParallelLinear, RowParallelLinear
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.parallel import Schedule, get_parallel_context
from mindspeed_mm.testing import run_ranks
from mindspeed_mm.testing.comparing.seeded import draw_parameters

X = torch.randn(7, 2, 12, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    """Any forward function, on the given members."""

    def __init__(self, forward, **members):
        super().__init__()
        self.function = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def linear(**options):
    return nn.Linear(12, 12, **options)


def chain(middle=lambda m, x: m.b(x), **members):
    """Return a `build` for three linear layers, with any code around the second."""

    def build():
        inner = Net(middle, **{"b": linear()} | {name: make() for name, make in members.items()})
        return nn.Sequential(linear(), inner, linear())

    return build


def failure(call, *args, **options):
    with pytest.raises(AssertionError) as caught:
        call(*args, **options)
    return str(caught.value).splitlines()


def test_parameters_depend_on_their_names_alone():
    def drawn(*further):
        model = nn.Sequential(nn.LayerNorm(999), nn.Linear(999, 64), *further)
        draw_parameters(model)
        return torch.cat([x.detach().flatten() for x in model[:2].parameters()])

    values = drawn()
    assert torch.equal(values, drawn(nn.Linear(64, 3)))
    assert not ((values == 0) | (values == 1)).any()
    assert torch.equal(values, values.bfloat16().float())
    assert torch.equal(values, values.half().float())


def test_it_returns_the_output_and_leaves_the_process_as_it_was(record, check):
    assert "does not exist. Record it" in failure(check.module, chain(), X)[0]
    state = torch.get_rng_state()
    with torch.no_grad():
        output = record.module(chain(), X)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_default_dtype() == torch.float32
    model = chain()()
    draw_parameters(model)
    assert torch.equal(output, model(X))


def test_refactoring_passes(record, check):
    record.module(chain(lambda m, x: m.b(x).relu()), X)
    check.module(chain(lambda m, x: m.act(m.b(x)), act=partial(nn.ReLU, inplace=True)), X)
    check.module(chain(lambda m, x: m.b(x).relu(), b=lambda: checkpoint_wrapper(linear())), X)
    for reentrant in (True, False):
        recomputed = partial(checkpoint, use_reentrant=reentrant)
        check.module(chain(lambda m, x, run=recomputed: run(lambda y: m.b(y).relu(), x)), X)


def test_parameters_that_came_or_went_are_listed(record, check):
    record.module(chain(), X)
    lines = failure(check.module, chain(b=partial(linear, bias=False), unused=linear), X)
    assert lines[:3] == [
        "The first module whose output differs is 1.b (Linear).",
        "Parameters that are new: 1.unused.weight, 1.unused.bias.",
        "Parameters that are gone: 1.b.bias.",
    ]
    assert failure(check.module, chain(unused=linear), X)[0].startswith("Parameters that are new")
    lines = failure(check.module, chain(b=lambda: linear().requires_grad_(False)), X)
    assert lines[0] == "The last module whose gradient differs is 1.b (Linear)."
    assert "  the gradient of 1.b.bias is missing." in lines


def test_tied_weights_and_modules_that_are_called_twice_or_never(record, check):
    def build(gain=1.0, tied=True):
        net = Net(lambda m, x: m.c(m.a(gain * m.a(x))), a=linear(), c=linear(), never=linear())
        if tied:
            net.c.weight = net.a.weight
        return net

    record.module(build, X, 0, cp=2)
    lines = failure(check.module, partial(build, 1 + 1e-8), X)
    assert lines[0] == "The first module whose output differs is a (Linear), in call 2."
    assert "Parameters that are new: c.weight." in failure(
        check.module, partial(build, 1, False), X
    )


def test_a_detach_is_found_where_there_is_no_parameter(record, check):
    def build(at=None):
        def gated(i):
            return Net(lambda m, x, gate: x.tanh() * (gate.detach() if i == at else gate))

        def forward(m, x, gate):
            return functools.reduce(lambda x, block: block(x, gate), m.blocks, x)

        return Net(forward, blocks=nn.ModuleList(map(gated, range(4))))

    record.module(build, (X, X.cos()))
    lines = failure(check.module, partial(build, 2), (X, X.cos()))
    assert lines[0] == "The last module whose gradient differs is blocks.2 (Net)."


def test_two_swapped_elements_are_seen_although_no_sample_holds_them(record, check):
    order = torch.arange(X.numel())
    build = partial(Net, lambda m, x: x.flatten()[order])
    record.module(build, X, constants=[0])
    order[:2] = torch.tensor([1, 0])
    assert "is the model itself (Net)" in failure(check.module, build, X, constants=[0])[0]


def test_changed_inputs_are_not_taken_for_a_changed_model(record, check):
    build, ids = partial(Net, lambda m, x, ids, gain: x[ids] * gain), torch.arange(5)
    record.module(build, (X, ids, 2))
    for inputs, complaint in [
        ((X.flip(0), ids, 2), "input 0 is off by"),
        ((X[:6], ids, 2), r"input 0 has shape \[6, 2, 12\]"),
        ((X, ids.flip(0), 2), "input 1 "),
        ((X, ids, 3), "input 2 is 3, and was 2."),
    ]:
        lines = failure(check.module, build, inputs)
        assert lines[0].startswith("The test's inputs have changed")
        assert re.search(complaint, lines[2])


def one_ulp_off(x):
    return x.nextafter(torch.full_like(x, torch.inf))


@pytest.mark.parametrize("holder", ["input", "buffer", "closure"])
def test_float32_tables_that_another_processor_rounds_otherwise_pass(record, check, holder):
    def run(golden, table, gain=1.0):
        def build():
            net = chain(lambda m, x: m.b(x) * gain * (m.table if holder == "buffer" else own))()
            net[1].register_buffer("table", table.clone() if holder == "buffer" else None)
            return net

        own = table if holder == "closure" else 1
        golden.module(build, table if holder == "input" else X)

    run(record, X.cos())
    run(check, one_ulp_off(X.cos()))
    failure(run, check, one_ulp_off(X.cos()), gain=1.001)
    failure(run, check, X.cos(), gain=1 + 1e-8)


def test_a_small_input_that_another_processor_rounds_otherwise_hides_nothing(update, check):
    def build(gain):
        return chain(lambda m, x: m.b(x) * gain)

    update().module(build(1), X)
    assert " is 1 (Net)" in failure(check.module, build(1 + 1e-8), one_ulp_off(X))[0]
    assert "inputs have changed" in failure(check.module, build(1), X * 1.001)[0]

    large = X.repeat(1000, 1, 1)
    update().module(build(1), large)
    assert (check.folder / "case.module.safetensors").stat().st_size < 5000
    check.module(build(1), one_ulp_off(large))


def test_a_module_may_be_called_on_other_pieces_if_the_results_stay(record, check):
    def in_tiles(m, x, gain=1):
        return torch.cat([m.b(tile.flatten(0, 1)).view_as(tile) * gain for tile in x.split(3)])

    record.module(chain(), X)
    check.module(chain(in_tiles), X)
    assert " is 1.b " in failure(check.module, chain(partial(in_tiles, gain=2)), X)[0]


def test_an_operator_without_a_float64_kernel_runs_in_float32(record, check):
    @torch.library.custom_op("mindspeed_mm_tests::narrow_sine", mutates_args=())
    def sine(x: torch.Tensor) -> torch.Tensor:
        if x.dtype == torch.float64:
            raise NotImplementedError("no kernel for Double")
        return x.sin()

    def build(gain):
        return chain(lambda m, x: m.b(x) + sine(x.detach()) * gain)

    record.module(build(1), X)
    check.module(build(1 + 2e-7), X)
    assert " is 1 (Net)" in failure(check.module, build(1.001), X)[0]


def test_the_output_of_a_diffusers_model(record, check):
    outputs = pytest.importorskip("diffusers.models.modeling_outputs")

    def build(gain):
        return Net(lambda m, x: outputs.Transformer2DModelOutput(m.a(x) * gain), a=linear())

    output = record.module(partial(build, 1), X)
    assert output.sample is output["sample"] and output.sample.shape == X.shape
    assert failure(check.module, partial(build, 2), X)[2].startswith("  output[0] is off")


def test_the_tests_patches_hold_on_the_ranks(record, check, monkeypatch):
    build = chain(b=nn.Tanh)
    record.module(build, X, 0, cp=2)
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x.sigmoid())
    assert " is 1.b (Tanh)" in failure(check.module, build, X, 0, cp=2)[0]


def test_a_model_that_asks_for_float32_is_held_to_float64(record, check):
    @functools.cache
    def table():
        return torch.arange(12).float().sin()

    def build(gain):
        return chain(lambda m, x: m.b(x.float() * gain * table() + torch.ones(12)))

    record.module(build(1.0), X)
    assert table().dtype == torch.float32
    assert " is 1.b " in failure(check.module, build(1 + 1e-8), X)[0]


def test_a_model_that_insists_on_float32_gets_its_tolerance(record, check):
    def build(gain):
        def middle(m, x):
            narrow = x.float()
            assert narrow.dtype == torch.float32
            return m.b((narrow * gain).to(x.dtype))

        return chain(middle)

    record.module(build(1.0), X)
    check.module(build(1 + 2e-7), X)
    assert " is 1.b " in failure(check.module, build(1.001), X)[0]


def test_buffers_keep_their_values_and_a_change_is_named(record, check):
    def norm(variance=2.0):
        layer = nn.BatchNorm1d(2).eval()
        layer.running_var.fill_(variance)
        return layer

    record.module(chain(b=lambda: nn.BatchNorm1d(2)), X, name="training")
    record.module(chain(b=norm), X)
    lines = failure(check.module, chain(b=partial(norm, 3.0)), X)
    assert lines[1] == "Changed buffers: 1.b.running_var."


@dataclasses.dataclass(frozen=True)
class Result:
    tokens: torch.Tensor
    more: dict
    note: str = "kept"


def test_dataclasses_dicts_masks_and_work_in_place(record, check):
    def forward(m, given, gain=1):
        x = m.a(given.tokens.mul_(2))
        x += m.a(given.tokens)
        hidden = torch.arange(12) > 8
        masked = [x.masked_fill(hidden, v) for v in (-torch.inf, torch.finfo(x.dtype).min)]
        return Result(x, {"masked": masked, "ids": given.tokens.argmax(-1), "last": gain * x})

    inputs, options = [Result(X, {})], {"dtype": torch.float16, "cp": 2}
    output = record.module(lambda: Net(forward, a=linear()), inputs, 0, **options)
    assert (output.tokens.shape, output.note) == (X.shape, "kept")
    lines = failure(check.module, lambda: Net(partial(forward, gain=2), a=linear()), inputs)
    assert lines[2].startswith("  output.more['last'] is off by")


def test_nan_and_overflow_are_traced_to_their_module(record, tmp_path):
    lines = failure(record.module, chain(lambda m, x: m.b(x).log()), X)
    assert lines[0] == "The first module whose output is not finite is 1 (Net)."
    assert not list(tmp_path.iterdir())
    lines = failure(record.module, chain(lambda m, x: m.b(x) * 6e4), X, dtype=torch.float16)
    assert lines[0] == "The first module whose output is not finite is 1 (Net)."
    assert "in float16" in lines[1]


def test_a_timestep_can_keep_its_dtype(record):
    build = partial(Net, lambda m, x, t: x * t.float().sin().to(x.dtype))
    inputs, options = (X, torch.tensor([937.0])), {"constants": [1], "dtype": torch.bfloat16}
    with pytest.warns(UserWarning, match=r"rounds 937 to 936. Pass keep_dtype=\[1\]"):
        assert "so no layout can be judged" in failure(record.module, build, inputs, **options)[0]
    output = record.module(build, inputs, keep_dtype=[1], name="kept", **options)
    assert torch.equal(output, X.bfloat16() * inputs[1].sin().bfloat16())


def test_dropout(record, check):
    def ours(p=0.5):
        return nn.Sequential(linear(), Dropout(p))

    assert (record.module(ours, X, 0, cp=2) == 0).any()
    assert " is 1 (Dropout)" in failure(check.module, partial(ours, 0.4), X)[0]
    check.module(ours, X, 0, dp=2)

    torchs = chain(b=nn.Dropout)
    record.module(torchs, X, name="torch")
    lines = failure(check.module, torchs, X, 0, name="torch", cp=2)
    assert " is 1.b (Dropout)" in lines[0]
    assert "draws random numbers" in lines[1]
    record.module(chain(lambda m, x: m.b(x) + torch.randn_like(x)), X, name="noise")


def test_on_ranks_all_of_them_get_the_verdict(record):
    def sharded(fault):
        """Before the fault: uneven shards, a fused weight, partial sums and a rank's own mean."""
        parallel = get_parallel_context()
        own = Net(lambda m, x: x + 0 * m.mean(x), mean=Net(lambda m, x: x.mean(0)))
        layer = TransformerLayer(12, 3, 7, fused_qkv=True, activation_fn="swiglu")
        last = Net(lambda m, x: fault(x, parallel.cp_rank * parallel.tp_rank))
        return nn.Sequential(own, layer, last, linear())

    def on_rank(parallel):
        record.module(partial(sharded, lambda x, rank: x * 1), X, 0)
        faults = (lambda x, rank: x + 1e-3 * rank, lambda x, rank: x + rank * (x - x.detach()))
        return [failure(record.module, partial(sharded, fault), X, 0)[0] for fault in faults]

    lines = [
        f"The {x} differs is 2 (Net)."
        for x in ("first module whose output", "last module whose gradient")
    ]
    assert run_ranks(on_rank, tp=2, cp=2) == [lines] * 4


def test_the_verdict_is_on_the_route_without_hooks(record, check):
    def build(is_wrong):
        def middle(m, x):
            return m.b(x) * (1.001 if is_wrong() and is_untouched(m.b) else 1)

        return chain(middle)

    record.module(build(lambda: False), X)
    for is_wrong, layout in [
        (lambda: True, {}),
        (lambda: get_parallel_context().cp_rank, {"cp": 2}),
    ]:
        lines = failure(check.module, build(is_wrong), X, 0, **layout)
        assert lines[0] == "The first module whose output differs is 1 (Net)."
        assert "fused or overlapped route" in lines[1]


def test_one_recording_serves_all_layouts_and_dtypes(record, check):
    def build():
        return TransformerLayer(12, 3, 20, qk_norm=True)

    record.module(build, X, 0)
    assert "not for bfloat16" in failure(check.module, build, X, dtype=torch.bfloat16)[0]
    record.module(build, X, 0, dtype=torch.bfloat16, tp=2, cp=2, schedule=Schedule(overlap=True))
    record.module(build, X, 0, dtype=torch.float64, tp=2, dp=2)
    check.module(build, X, 0, dtype=torch.float32, device="cpu")


def test_a_layout_that_builds_other_parameters(record):
    def build():
        bias = get_parallel_context().tp_size == 1
        return nn.Sequential(ColumnParallelLinear(12, 7), RowParallelLinear(7, 12, bias))

    assert "Parameters that are gone: 1.bias." in failure(record.module, build, X, 0, tp=2)[0]


def test_tolerance_is_for_the_layout_and_perturb_for_the_weights(record, check):
    def build(gain=1.0):
        return chain(lambda m, x: m.b(x) * (gain + 1e-4 * get_parallel_context().cp_rank))

    plain = record.module(build(), X, 0, cp=2, tolerance=1e-3)
    failure(check.module, build(), X, 0, cp=2, tolerance=1e-5)
    failure(check.module, build(1 + 1e-8), X, tolerance=1e-3)
    assert "  perturb is 0.1, and was 0.0." in failure(check.module, build(), X, perturb=0.1)
    assert not torch.allclose(record.module(build(), X, perturb=0.1, name="b"), plain, atol=0.01)


def test_scalar_gradients_do_not_fail_by_bad_luck(record):
    def forward(m, x):
        for gain in m.gains:
            x = x + 0.1 * gain * x.roll(1, -1).tanh()
        return x

    def build():
        return Net(forward, gains=nn.ParameterList(torch.zeros(()) for _ in range(60)))

    assert record.module(build, X, 0, dtype=torch.bfloat16, cp=4).shape == X.shape


def test_only_a_model_with_jumps_gets_other_weights_after_a_failure(record):
    def build(activation, slope=1.0):
        def middle(m, x):
            """The second rank's gradient is off with the first set of weights, or with all."""
            x, is_second = m.b(x), get_parallel_context().cp_rank
            is_first = torch.equal(m.b.bias.float(), first.b.bias)
            y = activation(x)
            gradient_only = (y - y.detach()) * is_second
            return y + (slope - 1 + 0.5 * is_first) * gradient_only

        return chain(middle)

    model = chain()()
    draw_parameters(model)
    first = model[1]
    record.module(build(F.relu), X, 0, cp=2)
    blame = "The last module whose gradient differs is 1.b (Linear)."
    assert failure(record.module, build(F.relu, 1.01), X, 0, cp=2)[0] == blame
    assert failure(record.module, build(F.gelu), X, 0, cp=2, name="smooth")[0] == blame


def test_a_kink_excuses_no_output(record):
    model = chain()()
    draw_parameters(model)

    def middle(m, x):
        """The second rank is off with the first set of weights only."""
        is_first = torch.equal(m.b.bias.float(), model[1].b.bias)
        return m.b(x).abs() * (1 + 0.1 * is_first * get_parallel_context().cp_rank)

    assert " is 1 (Net)" in failure(record.module, chain(middle), X, 0, cp=2)[0]


def test_a_layout_fault_below_the_rounding_of_bfloat16_is_found_in_float32(record):
    def build(gain, takes_float32=True):
        def middle(m, x):
            if x.dtype == torch.float32 and not takes_float32:
                raise RuntimeError("This kernel takes 16 bits.")
            return m.b(x) * (1 + gain * get_parallel_context().cp_rank)

        return chain(middle)

    options = {"dtype": torch.bfloat16, "cp": 2}
    lines = failure(record.module, build(1e-3), X, 0, **options)
    assert " is 1 (Net)" in lines[0] and " in float32 differs" in lines[1]
    assert record.module(build(0, takes_float32=False), X, 0, **options).dtype == torch.bfloat16


def test_an_update_in_one_dtype_keeps_the_errors_of_the_others(update, check):
    def build(shift, gain=1):
        return chain(lambda m, x: m.b(x + shift) * (gain if x.dtype == torch.float32 else 1))

    update().module(build(0), X)
    update().module(build(1), X, dtype=torch.bfloat16)
    check.module(build(1), X)
    assert "error in float32 has grown" in failure(check.module, build(1, 1.001), X)[0]


def test_a_submodule_that_is_cast_is_named(record, check):
    def middle(m, x):
        return m.b(x.to(m.b.weight.dtype)).to(x.dtype)

    record.module(chain(middle), X)
    lines = failure(check.module, chain(middle, b=partial(linear, dtype=torch.bfloat16)), X)
    assert lines[0] == "The first module whose dtype differs is 1.b (Linear)."


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_sound_relu_network_passes_with_any_input(record, dtype):
    def build():
        kinds = (partial(ColumnParallelLinear, 24, 48), nn.ReLU, partial(RowParallelLinear, 48, 24))
        return nn.Sequential(*(make() for make in kinds * 2))

    for seed in range(12):
        x = torch.randn(19, 2, 24, generator=torch.Generator().manual_seed(seed))
        assert record.module(build, x, 0, name=f"seed {seed}", dtype=dtype, tp=2).dtype == dtype


def test_a_fault_that_float64_does_not_reach_is_found(update, check):
    def with_kernel(gain):
        return chain(lambda m, x: m.b(x) * (1 if x.dtype == torch.float64 else gain))

    update().module(with_kernel(1), X)
    lines = failure(check.module, with_kernel(1.0001), X)
    assert lines[0] == "The first module whose error in float32 has grown is 1 (Net)."
    update().module(with_kernel(1.0001), X)
    check.module(with_kernel(1.0001), X)

    def waves(upcast):
        def middle(m, x):
            angles = upcast(torch.arange(900, 912)) * 0.37
            return m.b(x) + 0.2 * angles.sin().to(x.dtype)

        return chain(middle)

    options = {"dtype": torch.bfloat16, "name": "waves"}
    update().module(waves(torch.Tensor.float), X, **options)
    lines = failure(check.module, waves(torch.Tensor.bfloat16), X, **options)
    assert lines[0] == "The first module whose error in bfloat16 has grown is 1 (Net)."


@pytest.mark.parametrize(
    "middle",
    [lambda m, x: torch.vmap(m.b)(x), lambda m, x: sum(torch.func.jvp(m.b, (x,), (x.cos(),)))],
    ids=["vmap", "jvp"],
)
def test_a_module_inside_a_function_transform(record, check, middle):
    record.module(chain(middle), X)
    assert " is 1 (Net)" in failure(check.module, chain(lambda m, x: 2 * middle(m, x)), X)[0]


def test_one_wrong_token_of_thousands_is_seen_in_bfloat16(record):
    def middle(m, x):
        wrong = (torch.arange(len(x)) == 0)[:, None] * get_parallel_context().cp_rank
        return m.b(x) + 0.5 * (x.dtype == torch.bfloat16) * wrong.to(x.dtype)

    x = torch.randn(8000, 12, generator=torch.Generator().manual_seed(0))
    lines = failure(record.module, chain(middle), x, 0, dtype=torch.bfloat16, cp=2)
    assert " is 1 (Net)" in lines[0]
    assert "of its largest element" in lines[2]


def test_another_kind_of_device_may_choose_other_dtypes_but_no_coarser(record, check, tmp_path):
    from mindspeed_mm.testing.golden._module_recording import ModuleRecording

    def build(dtype):
        def middle(m, x):
            return m.b(m.cast(x).to(x.dtype))

        return chain(middle, cast=lambda: Net(lambda m, x: x.to(dtype)))

    record.module(build(torch.float16), X, dtype=torch.float16)
    lines = failure(check.module, build(torch.float32), X, dtype=torch.float16)
    assert lines[2] == "  1.cast returns float32, not float16."

    (path,) = tmp_path.iterdir()
    recording = ModuleRecording.load(path)
    recording.dtypes["float16"] = {"npu": recording.dtypes["float16"]["cpu"]}
    recording.errors["float16"] = {"npu": recording.errors["float16"]["cpu"]}
    recording.save(path)
    check.module(build(torch.float32), X, dtype=torch.float16)
    assert " is 1.cast " in failure(check.module, build(torch.bfloat16), X, dtype=torch.float16)[0]


def test_an_update_writes_only_what_has_changed(update, check, tmp_path):
    changed, path = chain(lambda m, x: F.gelu(m.b(x))), tmp_path / "case.module.safetensors"
    update().module(chain(), X)
    written = path.stat().st_mtime_ns, path.stat().st_ino
    run = update()
    run.module(chain(), X)
    assert "case has recorded it in this run" in failure(run.module, changed, X)[1]
    assert (path.stat().st_mtime_ns, path.stat().st_ino) == written
    update().module(changed, X)
    check.module(changed, X)


def test_other_files_are_refused(update, check, tmp_path):
    update().module(chain(), X)
    (path,) = tmp_path.iterdir()
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file(tensors, path, metadata | {"version": "2"})
    with pytest.raises(ValueError, match="format version 2"):
        check.module(chain(), X)
    save_file(tensors | {"index": tensors["index"][:50]}, path, metadata)
    with pytest.raises(ValueError, match="damaged"):
        check.module(chain(), X)
    update().module(chain(), X)


def test_wrong_calls_are_refused(record):
    model = linear()
    weight = model.weight.clone()
    with pytest.raises(ValueError, match=r"same parameters each time \(weight, bias\)"):
        record.module(lambda: model, X, dtype=torch.bfloat16)
    assert torch.equal(model.weight, weight)

    def refuses_float64(m, x):
        return {torch.float32: x}[x.dtype]

    for build, options, error, text in [
        (model, {}, TypeError, "lambda: Linear"),
        (lambda: None, {}, TypeError, "build returned a NoneType"),
        (lambda: torch.jit.script(linear()), {}, TypeError, "scripted module takes no hooks"),
        (partial(nn.LazyLinear, 3), {}, ValueError, "weight is lazy"),
        (partial(Net, lambda m, x: None), {}, ValueError, "of no tensors"),
        (partial(Net, refuses_float64), {}, ValueError, "does not run in float64"),
        (linear, {"dtype": "bf16"}, ValueError, "dtype='bf16' must be"),
        (linear, {"tolerance": -1}, ValueError, "tolerance=-1 must be"),
        (linear, {"keep_dtype": "time"}, ValueError, r"\['time'\] are not among the inputs"),
    ]:
        with pytest.raises(error, match=text):
            record.module(build, X, **options)
