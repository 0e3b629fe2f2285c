"""The passes through a module that `golden.module` compares."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.testing.comparing.locations import Location, plain_name
from mindspeed_mm.testing.comparing.messages import listed
from mindspeed_mm.testing.comparing.mixtures import Scores, break_ties_like, noting_scores
from mindspeed_mm.testing.comparing.module_call import LocalTensor, ModuleCall
from mindspeed_mm.testing.comparing.objects import from_all_ranks
from mindspeed_mm.testing.comparing.seeded import draw_parameters, seeded_like
from mindspeed_mm.testing.comparing.trace import Trace, Tracer

from ._dtype_watch import Discontinuities, DtypeWatch
from ._widening import Widening

Weights = Mapping[str, Any]  # a full state dict


@dataclass(frozen=True)
class Run:
    """One forward and backward pass."""

    output: Any
    results: dict[Location, LocalTensor]  # the model's outputs and all its gradients, on the CPU
    parameters: dict[str, list[int]]
    buffers: dict[Location, Tensor]  # before the pass
    generator: Tensor | None  # the CPU generator's state after the forward pass, if that drew
    trace: Trace
    scores: Scores  # of the routers, if the run was traced

    @property
    def tensors(self) -> dict[Location, Tensor]:
        return {location: held.tensor for location, held in self.results.items()}

    def draws_like(self, other: "Run") -> bool:
        if self.generator is None or other.generator is None:
            return self.generator is other.generator
        return torch.equal(self.generator, other.generator)


@dataclass(frozen=True)
class Case(ModuleCall):
    """The arguments of `golden.module`."""

    evaluates: bool = False  # whether to switch dropout off
    salt: str = ""  # for other weights and upstream gradients
    scores: Scores = field(default_factory=dict)  # the float64 run's, which decide near ties

    searches_objects: ClassVar[bool] = True

    def trial(self, number: int) -> "Case":
        """Return the same case with other weights and upstream gradients."""
        return replace(self, salt=f"{self.salt}trial {number}: ", scores={})

    def weights(self) -> Weights:
        as_built, cpu = replace(self, dtype=None), ParallelContext.single_device()
        module, second = as_built.module(cpu), as_built.module(cpu)
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError("A scripted module takes no hooks. Return it before torch.jit.script.")
        kept = {id(parameter) for parameter in second.parameters()}
        if shared := [name for name, x in module.named_parameters() if id(x) in kept]:
            raise ValueError(
                f"build returns the same parameters each time ({listed(shared)}), and the test "
                "would overwrite them. Make the whole module inside build."
            )
        draw_parameters(module, self.perturb, self.salt)
        return module.state_dict()

    def run(
        self,
        parallel: ParallelContext,
        weights: Weights,
        tracer: Tracer | None = None,
        mode: Callable[[], AbstractContextManager] = nullcontext,
    ) -> Run:
        """A collective. Only the module's own passes are inside `mode`."""
        module = self.module(parallel)
        _load(parallel, module, weights)
        if self.evaluates:
            module.eval()
        break_ties_like(self.scores, module)
        parameters = {plain_name(name): list(x.shape) for name, x in module.named_parameters()}
        buffers = {
            Location.of_member("buffer", name): x.detach().to("cpu", copy=True)
            for name, x in module.named_buffers()
        }
        noting: AbstractContextManager[Scores] = (
            noting_scores(module) if tracer else nullcontext({})
        )
        with nullcontext() if tracer is None else tracer.watching(module):
            with mode(), noting as scores:
                forward = self.forward(parallel, module)
            generator = torch.get_rng_state()
            upstream = {
                name: seeded_like(self.salt + name, x)
                for name, x in forward.outputs.items()
                if x.requires_grad
            }
            with mode():
                gradients = forward.backward(lambda name, x: upstream.get(name, x))
        outputs = {
            Location("output", "", name): LocalTensor(x) for name, x in forward.outputs.items()
        }
        results = {
            location: LocalTensor(x.detach().cpu(), shard)
            for location, (x, shard) in (outputs | gradients).items()
        }
        untouched = torch.Generator().manual_seed(torch.initial_seed()).get_state()
        return Run(
            self.on_cpu(forward.output),
            results,
            parameters,
            buffers,
            None if torch.equal(generator, untouched) else generator,
            Trace() if tracer is None else tracer.trace,
            scores,
        )

    def traced(self, one_device: ParallelContext, weights: Weights) -> Run:
        """Run on one device, and note each submodule's tensors and dtypes."""
        tracer = Tracer()
        return self.run(one_device, weights, tracer, lambda: DtypeWatch(tracer.note))


class Float64:
    """Runs a case in float64 on the CPU.

    Attributes:
        tables: the narrower tensors that the last run has read.
        discontinuities: see `DtypeWatch`.
    """

    def __init__(self, case: Case, weights: Weights) -> None:
        self._case = replace(case, dtype=torch.float64, keep_dtype=(), scores={})
        self._weights = weights
        self._widens = True
        self.tables: list[Tensor] = []
        self.discontinuities: Discontinuities = "nothing"

    def run(self, tracer: Tracer | None = None) -> Run:
        try:
            return self._run(tracer)
        except Exception as error:
            if not self._widens:
                raise ValueError(
                    f"The module does not run in float64 on the CPU: {error!r}. golden.module "
                    "needs that for its reference. Take dtypes and devices from the inputs, or use "
                    "golden(assert_matches_one_device(...))."
                ) from error
        # It may insist on float32 somewhere, to read the bits of a number or to call a kernel.
        self._widens = False
        return self.run(None if tracer is None else Tracer(leaves=tracer.leaves))

    def _run(self, tracer: Tracer | None) -> Run:
        note = (tracer or Tracer()).note
        widening, watch, cpu = Widening(note), DtypeWatch(note), ParallelContext.single_device()
        mode = widening.active if self._widens else lambda: watch
        run = self._case.run(cpu, self._weights, tracer, mode)
        self.tables = list(widening.narrow.values())
        self.discontinuities = (widening if self._widens else watch).discontinuities
        return run


def _load(parallel: ParallelContext, module: nn.Module, weights: Weights) -> None:
    unfilled, unused = module.load_state_dict(weights, strict=False)
    for rank, (came, went) in from_all_ranks(parallel, (unfilled, unused)).items():
        if lines := describe_new_and_gone(came, went):
            heading = f"On rank {rank} of {parallel}, build returns another model than on one CPU."
            raise AssertionError("\n".join([*lines, heading]))


def describe_new_and_gone(came: list[str], went: list[str]) -> list[str]:
    both = {"are new": came, "are gone": went}
    return [f"Parameters that {what}: {listed(names)}." for what, names in both.items() if names]
