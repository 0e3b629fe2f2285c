"""`mindspeed-mm verify`: the acceptance test for a new cluster."""

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass

import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from mindspeed_mm import backends
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.testing._compare import Difference, tolerance_for
from mindspeed_mm.testing._parity import from_all_ranks, parity_tolerance
from mindspeed_mm.testing._recording import Recording

from ._cases import CASES, GOLDEN_FOLDER, Case
from .layout import add_layout_arguments, launch_layout

_DTYPES = ("float64", "float32", "bfloat16", "float16")


@dataclass(frozen=True)
class _Result:
    case: Case
    dtype: str
    parity: float  # the largest relative error of any rank
    golden: float
    complaints: list[str]


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = (
        "Each case is an attention layer. Parity compares its output and all its gradients with "
        "one device's; golden compares its output with one recorded in float64. "
        "The exit code is 1 if any case fails."
    )
    parser.add_argument(
        "--dtype",
        nargs="+",
        choices=_DTYPES,
        help="default: all on a CPU, and all but float64 elsewhere",
    )
    parser.add_argument(
        "--case", nargs="+", choices=[case.name for case in CASES], help="default: all"
    )
    add_layout_arguments(parser)


def run(args: Namespace) -> int:
    return launch_layout(verify, args, preload=["torch._dynamo"])


def verify(parallel: ParallelContext, args: Namespace) -> int:
    """Run the cases on this rank, print them on rank 0, and return the exit code on all."""
    dtypes = args.dtype or (_DTYPES if parallel.device.type == "cpu" else _DTYPES[1:])
    if "float64" in dtypes and not backends.supports_float64(parallel.device):
        raise ValueError(f"{parallel.device.type} has no float64. Leave it out of --dtype.")
    cases = [case for case in CASES if args.case is None or case.name in args.case]
    console = Console(
        quiet=dist.is_initialized() and dist.get_rank() > 0, markup=False, highlight=False
    )
    console.print(f"Verifying {parallel}", soft_wrap=True)
    console.print(f"on {backends.describe_device(parallel.device)}")
    runs = [(case, dtype) for case in cases for dtype in dtypes]
    steps = track(runs, "Cases", console=console, transient=True, disable=not console.is_terminal)
    results = [_run_case(parallel, case, dtype) for case, dtype in steps]
    _report(console, results)
    return int(any(result.complaints for result in results))


def _run_case(parallel: ParallelContext, case: Case, dtype: str) -> _Result:
    try:
        output, parity = case.parity(getattr(torch, dtype)).run(parallel)
    except Exception:
        # The ranks may be out of step now, so no further case can run.
        print(f"The case {case.name!r} in {dtype} raised an error.", file=sys.stderr)
        raise
    recording = Recording.load(GOLDEN_FOLDER / f"{case.name}.safetensors")
    found = from_all_ranks(parallel, (parity, recording.differences({"output": output})))
    parity_error, parity_complaints = _worst("parity", {r: both[0] for r, both in found.items()})
    golden_error, golden_complaints = _worst("golden", {r: both[1] for r, both in found.items()})
    return _Result(case, dtype, parity_error, golden_error, parity_complaints + golden_complaints)


def _worst(check: str, by_rank: dict[int, list[Difference]]) -> tuple[float, list[str]]:
    errors = {rank: max(each.error for each in found) for rank, found in by_rank.items()}
    rank = max(errors, key=errors.__getitem__)
    complaints = [each.complaint for each in by_rank[rank] if each.complaint]
    return errors[rank], [f"{check}, rank {rank}: {complaint}" for complaint in complaints]


def _report(console: Console, results: list[_Result]) -> None:
    table = Table("case", "", "dtype", "parity", "golden", "", box=None, pad_edge=False)
    previous = None
    for result in results:
        names = ("", "") if result.case is previous else (result.case.name, result.case.summary)
        errors = (f"{error:.0e}" for error in (result.parity, result.golden))
        verdict = Text("FAIL", "bold red") if result.complaints else Text("ok", "green")
        table.add_row(*names, result.dtype, *errors, verdict)
        previous = result.case
    console.print(table)
    console.print("\nThe figures are the largest relative errors. Their limits, parity and golden:")
    for name in dict.fromkeys(result.dtype for result in results):
        dtypes = [getattr(torch, name)]
        console.print(f"  {name:9}{parity_tolerance(dtypes):.0e}  {tolerance_for(dtypes):.0e}")
    failed = [result for result in results if result.complaints]
    for result in failed:
        lines = [f"\n{result.case.name} in {result.dtype}:", *result.complaints]
        console.print("\n  ".join(lines), soft_wrap=True)
    console.print(f"\n{len(results) - len(failed)} passed, {len(failed)} failed.")
