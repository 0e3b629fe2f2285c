"""Check every tiny stock model, and write the page of results: `python -m tests.stock.table`."""

from dataclasses import dataclass
from importlib.metadata import version

import torch

from mindspeed_mm.stock import Report
from mindspeed_mm.testing import assert_matches_untouched, preload, run_ranks
from tests.processes import ROOT
from tests.stock import diffusers_transformers, diffusers_vaes, transformers_models
from tests.stock.float64 import OnlyFloat64

PAGE = ROOT / "docs" / "stock-models-tried.md"
GROUPS = {
    "Transformers of diffusers": diffusers_transformers.CASES,
    "Autoencoders of diffusers": diffusers_vaes.CASES,
    "UNets of diffusers": diffusers_vaes.OTHER_CONVOLUTIONAL,
    "Models of transformers": transformers_models.CASES,
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}
LEFT_OUT = diffusers_transformers.LEFT_OUT | diffusers_vaes.LEFT_OUT
NO_FLOAT64 = {"AutoencoderTiny", "MMAudioVAE"}  # they fail in it even when untouched
IN_FLOAT64 = {*diffusers_vaes.CASES, *diffusers_vaes.OTHER_CONVOLUTIONAL} - NO_FLOAT64

INTRODUCTION = """\
# Stock models tried

This page lists the unmodified models on which `parallelize` was checked. It is written by
`python -m tests.stock.table`, here with {versions}.

Each model is built tiny, with random weights, and runs on 3 CPU ranks at sizes that do not divide
by 3. `assert_matches_untouched` compares its outputs and all its gradients with those of an
untouched copy. Each element may differ by 5e-5 of its own size plus its tensor's root mean square.
The check runs in float32, with two exceptions:

- Autoencoders and UNets run in float64, because float32's rounding adds up over their many layers.
  The tolerance stays, since many of them cast to float32 inside.
  {no_float64} cannot run in float64, and stay in float32.
- {rounding} round to bfloat16 inside.
  In float32, their gradients differ from an untouched copy's by about as much as that copy's own
  do when its upstream gradient is scaled. They run in float64 with those casts disabled, at
  a tolerance of 1e-10.

"Layers sharded" counts the layers with parameters that got a sharded input. The others, such as
the embeddings of a timestep or a prompt, ran replicated. An operator that gathers inside a block
costs time and memory, but does not change the result. A convolutional encoder, decoder or UNet is
one block as a whole. Another config may take another path, so call `stock.report` on your model.
"""


@dataclass(frozen=True)
class Result:
    """The report of a model that equals its untouched copy, or else what went wrong."""

    report: Report | None = None
    error: str = ""

    @property
    def stays_sharded(self):
        """A model that never shards gathers nothing either, but does not count."""
        report = self.report
        return bool(report and report.sharded_modules and not report.gathers_in_blocks)


def check(name):
    """Return the model's report, or raise if it differs from its untouched copy."""
    __tracebackhide__ = True
    preload("diffusers.models.modeling_utils", "transformers.modeling_utils")
    return run_ranks(_compare, name, cp=3)[0]


def _compare(_, name):
    case = CASES[name]
    if name in diffusers_transformers.ROUND_TO_BFLOAT16:
        with OnlyFloat64():
            return assert_matches_untouched(case.build, case.inputs, dtype=torch.float64)
    dtype = torch.float64 if name in IN_FLOAT64 else None
    return assert_matches_untouched(case.build, case.inputs, dtype=dtype, tolerance=5e-5)


def sweep():
    results = {}
    for name in CASES:
        try:
            results[name] = Result(check(name))
        except Exception as error:
            results[name] = Result(error=f"{type(error).__name__}: {error}")
        print(f"{name}: {results[name].error or 'equal'}", flush=True)
    return results


def page(results):
    counts = [
        (
            title,
            len(names),
            sum(not results[name].error for name in names),
            sum(results[name].stays_sharded for name in names),
        )
        for title, names in GROUPS.items()
    ]
    parts = [_introduction(), _table(["Models", "Cases", "Equal", "No gather in a block"], counts)]
    for title, names in GROUPS.items():
        rows = [_row(name, results[name]) for name in names]
        header = ["Model", "Result", "Layers sharded", "Gathers inside a block"]
        parts += [f"## {title}", _table(header, rows)]
    parts += [
        "## Left out",
        "Every other transformer and autoencoder that diffusers exports is listed above.",
        _table(["Model", "Reason"], [(f"`{name}`", f"It {why}") for name, why in LEFT_OUT.items()]),
    ]
    return "\n\n".join(parts) + "\n"


def _introduction():
    libraries = ("torch", "diffusers", "transformers")
    versions = [f"{name} {version(name).partition('+')[0]}" for name in libraries]
    return INTRODUCTION.format(
        versions=f"{', '.join(versions[:-1])} and {versions[-1]}",
        no_float64=" and ".join(f"`{name}`" for name in sorted(NO_FLOAT64)),
        rounding=" and ".join(f"`{name}`" for name in diffusers_transformers.ROUND_TO_BFLOAT16),
    ).strip()


def _row(name, result):
    model, comma, variant = name.partition(",")
    label = f"`{model}`{comma}{variant}"
    if (report := result.report) is None:
        return label, "**Fails**", "", ""
    sharded, replicated = len(report.sharded_modules), len(report.replicated_modules)
    operators = sorted({f"`{each.operator}`" for each in report.gathers_in_blocks})
    return label, "Equal", f"{sharded} of {sharded + replicated}", ", ".join(operators)


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


if __name__ == "__main__":
    results = sweep()
    PAGE.write_text(page(results))
    raise SystemExit(any(result.error for result in results.values()))
