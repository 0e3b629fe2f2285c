"""`mindspeed-mm verify`: the acceptance test for a new cluster. Internal."""

import pickle
import tempfile
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import track

from mindspeed_mm import __version__, backends
from mindspeed_mm.checkpoint.atomic_writes import replacing
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.mesh.agreement import gather_results

from ._acceptance import reports
from ._acceptance.all_checks import CHECKS
from ._acceptance.job import Job
from ._acceptance.results import Result, Results
from ._acceptance.runner import Stalled, run_case
from .launcher import launched_world_size
from .layout import add_layout_arguments, launch_layout

_DTYPES = ("float64", "float32", "bfloat16", "float16")
_IMPORTED_LATE = ["torch._dynamo", "torch.distributed.fsdp", "mindspeed_mm.checkpoint._dcp"]


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = (
        "Attention layers are compared with one device (parity) and with outputs recorded in "
        "float64 (golden). Blocks, a tiny model and a mixture of experts are compared with "
        "formulas in float64. The exit code is 1 if any case fails."
    )
    add = parser.add_argument
    add(
        "--dtype",
        nargs="+",
        choices=_DTYPES,
        help="default: all on a CPU, and all but float64 elsewhere",
    )
    add("--case", nargs="+", choices=[check.name for check in CHECKS], help="default: all")
    add("--junit-xml", type=Path, metavar="FILE", help="also write the results as JUnit XML")
    add("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    add(
        "--checkpoint-dir",
        type=Path,
        metavar="FOLDER",
        help="a folder that all hosts share, for the checkpoint case (default: a temporary one)",
    )
    add_layout_arguments(parser, experts=True)


def run(args: Namespace) -> int:
    if args.junit_xml and args.json and args.junit_xml.resolve() == args.json.resolve():
        raise ValueError(f"--junit-xml and --json both name {args.json}. Give each its own file.")
    if launched_world_size() is not None or args.tp * args.cp * (args.dp or 1) == 1:
        return launch_layout(verify, args)
    with tempfile.TemporaryDirectory(prefix="mindspeed-mm-") as folder:
        return _run_with_restarts(args, Path(folder) / "results.pickle")


def _run_with_restarts(args: Namespace, journal: Path) -> int:
    """Start our own ranks, and new ones for the other cases whenever one case has ended them."""
    results = None
    while True:
        try:
            function = partial(verify, results=results, journal=journal)
            return launch_layout(function, args, preload=[__name__, *_IMPORTED_LATE])
        except Exception as error:
            if not journal.exists():  # the ranks did not get as far as a case
                if results is not None:
                    _write_reports(results, args, None)
                    reports.show(_console(), results)
                raise
            results = pickle.loads(journal.read_bytes())
            journal.unlink()
            if not (left := results.unfinished()):
                raise
            results.give_up(results.entries[left[0]].case, f"The job stopped: {error}")


def verify(
    parallel: ParallelContext,
    args: Namespace,
    results: Results | None = None,
    journal: Path | None = None,
) -> int:
    """Run the cases on this rank, report them on the first, and return the exit code on all.

    Args:
        results: those of ranks that have stopped, to go on from.
        journal: where to keep the results for ranks that may follow.
    """
    job, console = Job(parallel, args.distributed_backend, args.checkpoint_dir), _console()
    if results is None:
        results = _plan(parallel, args)
        console.print(f"Verifying {parallel}", soft_wrap=True)
        console.print(f"on {results.setup['device']}")

    def record() -> None:
        if job.hosts.rank == 0:
            _write_reports(results, args, journal)

    gather_results(job.hosts, partial(_check_folder, args.checkpoint_dir))
    gather_results(job.hosts, record)
    checks, hidden = {check.name: check for check in CHECKS}, not console.is_terminal
    for index in track(
        results.unfinished(), "Cases", console=console, transient=True, disable=hidden
    ):
        if (planned := results.entries[index]).status == "unfinished":
            try:
                results.entries[index] = run_case(job, checks[planned.case], planned)
            except Stalled as error:
                results.give_up(planned.case, str(error))
            gather_results(job.hosts, record)
    job.close_contexts()
    reports.show(console, results)
    return int(not results.is_ok)


def _console() -> Console:
    quiet = dist.is_initialized() and dist.get_rank() > 0
    return Console(quiet=quiet, markup=False, highlight=False)


def _plan(parallel: ParallelContext, args: Namespace) -> Results:
    device = parallel.device
    dtypes = dict.fromkeys(args.dtype or (_DTYPES if device.type == "cpu" else _DTYPES[1:]))
    if "float64" in dtypes and not backends.supports_float64(device):
        raise ValueError(f"{device.type} has no float64. Leave it out of --dtype.")
    checks = [check for check in CHECKS if args.case is None or check.name in args.case]
    algorithm = args.context_parallel_algo.removesuffix("_cp_algo")
    sizes = f"tp{parallel.tp_size}-cp{parallel.cp_size}-dp{parallel.dp_size}"
    sizes += f"-ep{parallel.ep_size}" if parallel.ep_size > 1 else ""
    setup = {
        "layout": f"{sizes}-{algorithm}",
        "device": backends.describe_device(device),
        "backend": parallel.groups.stage.backend or "none",
        "torch": str(torch.__version__),
        "mindspeed_mm": __version__,
    }
    return Results([Result(c.name, c.summary, dtype) for c in checks for dtype in dtypes], setup)


def _check_folder(folder: Path | None) -> None:
    if folder is not None and not folder.is_dir():
        raise ValueError(f"--checkpoint-dir {folder} is no folder. Name one that all hosts share.")


def _write_reports(results: Results, args: Namespace, journal: Path | None) -> None:
    for path, render in ((args.junit_xml, reports.as_junit), (args.json, reports.as_json)):
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(render(results), encoding="utf-8")
    if journal is not None:
        with replacing(journal) as partial_file:
            partial_file.write_bytes(pickle.dumps(results))
