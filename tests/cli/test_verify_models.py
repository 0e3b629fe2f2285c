"""The cases of `verify` beyond one attention layer, its reports, and cases that go wrong."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist

from mindspeed_mm import backends
from mindspeed_mm.checkpoint.held import Held
from mindspeed_mm.cli import main
from mindspeed_mm.cli._acceptance.all_checks import CHECKS
from mindspeed_mm.cli._acceptance.attention_cases import CASES
from mindspeed_mm.models import _blocks
from mindspeed_mm.models.common import _late_gradient
from mindspeed_mm.models.common.ffn import FeedForward
from mindspeed_mm.parallel import ParallelContext, schedule
from mindspeed_mm.parallel.exchanges.steps import Steps
from mindspeed_mm.testing import preload, run_ranks
from tests.dry_run import counting, run_dry
from tests.processes import environment
from tests.stand_ins import stand_in

preload("torch.distributed.fsdp", "mindspeed_mm.checkpoint._dcp", "mindspeed_mm.cli.verify")

MODELS = " ".join(check.name for check in CHECKS[len(CASES) :])


@pytest.fixture
def verify(tmp_path):
    """Run `verify` on ranks, inside `fault()`. Return each case of its JSON by name."""

    def call(flags, ranks, fault=nullcontext, dtype="float32"):
        report = ["--json", str(tmp_path / "a.json"), "--junit-xml", str(tmp_path / "new/a.xml")]

        def on_rank():
            with fault():
                return main(["verify", *flags.split(), "--dtype", dtype, *report])

        codes = run_ranks(on_rank, world_size=ranks, timeout=600)
        content = json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)
        assert codes == [int(not content["ok"])] * ranks
        return {case["case"]: case for case in content["cases"]}

    return call


def statuses(cases):
    return {name: case["status"] for name, case in cases.items()}


def messages(case):
    return "\n".join(case["messages"])


def test_every_case_passes_and_none_is_skipped(verify):
    cases = verify(f"--tp 2 --cp 2 --ep 4 --case {MODELS}", 4, dtype="float64")
    assert statuses(cases) == dict.fromkeys(MODELS.split(), "passed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "ranks", "skipped"),
    [
        ("--tp 3 --ep 3", 3, {"ddp", "fsdp"}),
        ("--cp 3 --context-parallel-algo megatron_cp_algo", 3, {"dispatch"}),
        ("--tp 2 --dp 2 --ep 2", 4, set()),
        ("--dp 3 --ep 3", 3, {"overlap"}),
    ],
)
def test_layouts_in_which_nothing_divides_or_replicas_differ(flags, ranks, skipped, verify):
    cases = verify(f"{flags} --case {MODELS}", ranks)
    assert statuses(cases) == {n: "skipped" if n in skipped else "passed" for n in MODELS.split()}


def test_a_run_that_skips_every_case_is_not_green(capsys):
    assert main(["verify", "--case", "fsdp"]) == 1
    assert "Nothing was verified" in capsys.readouterr().out


def test_one_device_skips_with_reasons_what_needs_more(tmp_path, capsys):
    flags = f"--case {MODELS} --dtype float32 --junit-xml {tmp_path / 'a.xml'}"
    assert main(["verify", *flags.split()]) == 0
    out = capsys.readouterr().out
    assert "12 passed, 0 failed, 6 skipped." in out
    assert "fsdp: no two ranks hold the same weights without --cp or --dp." in out
    (suite,) = ElementTree.parse(tmp_path / "a.xml").getroot()
    counts = [suite.get(name) for name in ("tests", "failures", "errors", "skipped")]
    assert counts == ["18", "0", "0", "6"]
    skipped = [test.get("name") for test in suite.iterfind("testcase[skipped]")]
    names = "overlap", "reduction", "ddp", "fsdp", "dispatch", "checkpoint"
    assert skipped == [f"{name}[float32]" for name in names]


def steps_joined_in_their_own_order():
    return mock.patch.object(Steps, "join", lambda self, by_step: torch.cat(by_step, self.dim))


def weight_gradient_without_the_last_step():
    backward = _late_gradient._WeightGradient.backward

    def broken(ctx, grad):
        x, grads = ctx.factors[-1]
        ctx.factors[-1] = x * (len(ctx.factors) == 1), grads
        return backward(ctx, grad)

    return mock.patch.object(_late_gradient._WeightGradient, "backward", staticmethod(broken))


@pytest.mark.parametrize(
    ("fault", "wrong_output"),
    [(steps_joined_in_their_own_order, True), (weight_gradient_without_the_last_step, False)],
)
def test_a_fault_in_the_overlapped_route_alone_fails(fault, wrong_output, verify):
    cases = verify("--tp 2 --case uneven model overlap", 2, fault)
    assert statuses(cases) == {"uneven": "passed", "model": "passed", "overlap": "failed"}
    assert ("output, rank" in messages(cases["overlap"])) == wrong_output
    assert "gradients, rank" in messages(cases["overlap"])


@pytest.mark.parametrize(("flag", "kinds"), [("--tp", "gather"), ("--cp", "ulysses")])
def test_right_numbers_without_overlap_fail(flag, kinds, verify):
    def never():
        return mock.patch.object(schedule, "overlaps", return_value=False)

    case = verify(f"{flag} 2 --case overlap", 2, never)["overlap"]
    assert case["status"] == "failed" and max(case["errors"].values()) < 1e-4
    for message, direction in zip(case["messages"], ("forward", "backward"), strict=True):
        assert direction in message and kinds in message


def scaled(owner, name):
    original = getattr(owner, name)
    return lambda: mock.patch.object(owner, name, lambda *a, **k: original(*a, **k) * 1.01)


def gradients_not_reduced():
    return mock.patch.object(ParallelContext, "reduce_gradients")


def nothing_recomputed():
    faults = ExitStack()
    faults.enter_context(mock.patch.object(_blocks.Blocks, "calls", lambda self: [*self]))
    faults.enter_context(mock.patch.object(schedule, "recomputes_head_groups", return_value=False))
    return faults


def checkpoint_read_in_part():
    boxes = Held.boxes

    def first_unless_saving(self, owned=False):
        return boxes(self, owned) if owned else boxes(self)[:1]

    return mock.patch.object(Held, "boxes", first_unless_saving)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "fault", "text"),
    [
        ("dit dual-stream model", scaled(FeedForward, "forward"), "output, rank"),
        ("single-stream", scaled(backends, "attention"), "output, rank"),
        ("sinks blocks partial-blocks", scaled(backends, "attention"), "output, rank"),
        ("delta-net", gradients_not_reduced, "the gradient of A_log"),
        ("decoding", scaled(backends, "paged_attention"), "the logits after a prompt of 3"),
        ("ddp fsdp", gradients_not_reduced, "norm.weight"),
        ("reduction", scaled(ParallelContext, "clip_grad_norm_"), "the norm for clipping"),
        ("recompute head-groups", nothing_recomputed, "Backward did not run"),
        ("experts dispatch", scaled(backends, "grouped_matmul"), "output, rank"),
        ("experts dispatch", gradients_not_reduced, "experts.down_proj"),
        ("checkpoint", checkpoint_read_in_part, "the value of"),
    ],
)
def test_each_case_fails_on_a_fault_in_its_subject(names, fault, text, verify):
    for case in verify(f"--tp 2 --cp 2 --ep 2 --case {names}", 4, fault).values():
        assert case["status"] == "failed" and text in messages(case)


def test_an_error_on_one_rank_and_a_nan_do_not_hide_later_cases(verify, tmp_path):
    def faults():
        forward, calls = FeedForward.forward, []

        def broken(*args, **kwargs):
            calls.append(None)
            if len(calls) == 1 and dist.get_rank() == 1:
                raise MemoryError("\x1b[31m<none> left")
            out = forward(*args, **kwargs)
            return out * torch.nan if type(args[0].net[0].activation) is torch.nn.SiLU else out

        return mock.patch.object(FeedForward, "forward", broken)

    cases = verify("--tp 2 --case dit single-stream model", 2, faults)
    assert statuses(cases) == {"dit": "error", "single-stream": "passed", "model": "failed"}
    assert cases["model"]["errors"] == {"output": None, "gradients": None}
    (suite,) = ElementTree.parse(tmp_path / "new/a.xml").getroot()
    assert (suite.get("errors"), suite.get("failures")) == ("1", "1")
    error = suite.find("testcase/error")
    assert error.get("message") == "Rank 1 raised MemoryError: [31m<none> left"
    assert "in broken" in error.text


def test_hosts_without_a_shared_folder(verify, tmp_path):
    (folder := tmp_path / "folder").mkdir()

    def apart():
        faults, access = ExitStack(), os.access
        faults.enter_context(mock.patch.object(tempfile, "tempdir", str(folder)))
        if dist.get_rank() == 1:
            seen = lambda path, mode: Path(path).parent != folder and access(path, mode)  # noqa: E731
            faults.enter_context(mock.patch.object(os, "access", seen))
        return faults

    flags = "--cp 2 --case checkpoint"
    for more, status in (("", "skipped"), (f" --checkpoint-dir {folder}", "error")):
        case = verify(flags + more, 2, apart)["checkpoint"]
        assert case["status"] == status
        assert "rank 1 cannot write" in messages(case) and "--checkpoint-dir" in messages(case)
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--checkpoint-dir absent", "absent is no folder"),
        ("--json a --junit-xml ./a", "Give each its own file"),
        ("--json .", "Is a directory"),
    ],
)
def test_a_bad_path_is_refused_before_any_case(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="1"):
        main(["verify", *flags.split()])
    assert message in capsys.readouterr().err


def run_faulty(launcher, flags, report):
    script = Path(__file__).with_name("faulty_verify.py")
    flags = f"--cp 2 --dtype float32 bfloat16 --json {report} {flags}"
    command = [sys.executable, *launcher.split(), script, *flags.split()]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=400)
    assert done.returncode == 1, done.stderr
    return done.stdout, json.loads(report.read_text())["cases"]


@pytest.mark.slow
def test_new_ranks_go_on_after_a_death_and_a_hang(tmp_path):
    flags = "--case even dies hangs short --distributed-timeout 15"
    out, cases = run_faulty("", flags, tmp_path / "a.json")
    assert [case["status"] for case in cases] == ["passed"] * 2 + ["error"] * 4 + ["passed"] * 2
    assert "rank 1" in messages(cases[2]).lower() and "rank 1" in messages(cases[4]).lower()
    assert out.count("Verifying") == out.count("4 passed, 4 failed.") == 1


@pytest.mark.slow
def test_a_job_that_dies_under_torchrun_leaves_a_report_that_says_so(tmp_path):
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    torchrun += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    _, cases = run_faulty(torchrun, "--case even dies short", tmp_path / "a.json")
    assert [case["status"] for case in cases] == ["passed"] * 2 + ["unfinished"] * 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["npu", "cuda"])
def test_the_accelerators_kernels_take_every_case(kind, verify):
    def on_stand_in():
        backends.forbid_fallback()
        return stand_in(kind)

    cases = verify(f"--cp 2 --ep 2 --case {MODELS}", 2, on_stand_in, "bfloat16")
    lacking = {"experts": "skipped"} if kind == "cuda" else {}  # that stand-in is an A100
    assert statuses(cases) == dict.fromkeys(MODELS.split(), "passed") | lacking


@pytest.mark.parametrize(("dtype", "status"), [("bfloat16", "passed"), ("float32", "skipped")])
def test_a_gpu_proves_the_dispatch_even_without_a_grouped_kernel(dtype, status, verify):
    def on_stand_in():
        backends.forbid_fallback()
        return stand_in("cuda", capability=(9, 0))

    cases = verify("--ep 2 --case experts dispatch", 2, on_stand_in, dtype)
    assert statuses(cases) == {"experts": status, "dispatch": "passed"}
    assert ("no fused kernel" in messages(cases["experts"])) == (status == "skipped")


@pytest.mark.slow
def test_every_case_runs_through_and_overlaps_on_the_npu_dry_run(tmp_path):
    def on_rank():
        backends.forbid_fallback()
        flags = f"--tp 2 --cp 4 --ep 8 --dtype bfloat16 --json {tmp_path / 'a.json'}"
        with counting() as counts:
            main(["verify", *flags.split()])
        return counts.fallbacks, set(counts.kernels)

    for fallbacks, kernels in run_dry(on_rank, world_size=8, timeout=600):
        assert not fallbacks
        assert "aclnnFlashAttentionScoreGrad" in kernels
    for case in json.loads((tmp_path / "a.json").read_text())["cases"]:
        assert case["status"] == "failed", messages(case)  # since nothing is computed
        assert "route, rank" not in messages(case)
