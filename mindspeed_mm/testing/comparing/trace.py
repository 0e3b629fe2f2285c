"""Record what passes between a model's submodules during one pass. Internal."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mindspeed_mm.backends.torch_internals import version_of
from mindspeed_mm.models.common.moe import GroupedExperts, Router

from .dtypes import coarsest, dtype_name
from .locations import Location, plain_name
from .module_call import input_name
from .nested import named_tensors

Call = tuple[str, int]  # a module's name, and which of its calls this is
ROOT: Call = ("", 1)


class Dtypes(NamedTuple):
    returned: str  # the coarsest of a module's outputs
    computed: str  # the coarsest result of any operator inside it


@dataclass
class Trace:
    """What each submodule returned, and the gradient that it sent back to each of its inputs."""

    values: dict[Location, Tensor] = field(
        default_factory=dict
    )  # outputs in the order of returning
    callers: dict[Call, Call | None] = field(default_factory=dict)  # in the order of calling
    classes: dict[str, str] = field(default_factory=dict)
    dtypes: dict[str, Dtypes] = field(default_factory=dict)
    # The modules whose tensors are lists of tokens, in an order that depends on the layout.
    unordered: set[str] = field(default_factory=set)

    def outline(self) -> "Trace":
        """Return the same order of events, without the tensors' elements."""
        return replace(self, values=dict.fromkeys(self.values, torch.empty(0, device="cpu")))

    def describe(self, module: str) -> str:
        kind = f" ({self.classes[module]})" if module in self.classes else ""
        return (module or "the model itself") + kind

    def enclosing(self, location: Location) -> Iterator[Call]:
        call = self.callers.get((location.module, location.call))
        while call is not None:
            yield call
            call = self.callers[call]

    def in_backward_order(self, locations: Collection[Location]) -> list[Location]:
        """Sort gradients by when they are complete, which is where their module's call began."""
        starts = {call: index for index, call in enumerate(self.callers)}

        def start(location: Location) -> int:
            module, call = location.module, location.call
            while module and (module, call) not in starts:  # it only holds parameters
                module = module.rpartition(".")[0]
            return starts.get((module, call), 0)

        return sorted(locations, key=lambda location: (start(location), location), reverse=True)

    def culprit(self, differing: Collection[Location]) -> Location | None:
        """Return the first output among `differing`; without one, the last gradient."""
        outputs = [location for location in differing if location.kind == "output"]
        returned = {location: index for index, location in enumerate(self.values)}
        outputs.sort(key=lambda location: returned.get(location, len(returned)))
        return next(iter(outputs or self.in_backward_order(differing)), None)

    def blame(self, location: Location) -> str:
        module = self.describe(location.module) + (
            f", in call {location.call}" if location.call > 1 else ""
        )
        if location.kind == "output":
            return f"The first module whose output differs is {module}."
        return f"The last module whose gradient differs is {module}."


class Tracer:
    """Fills a `Trace` through hooks.

    A hook on a linear layer or a norm makes our layers call it, where they would fuse it or
    overlap it. So a traced pass can find a fault, but it cannot stand for the plain pass.

    Args:
        leaves: whether to watch the modules that have no submodules, too.
    """

    def __init__(self, *, leaves: bool = True) -> None:
        self.trace, self.leaves = Trace(), leaves
        self._counts: Counter[str] = Counter()
        self._open: list[tuple[Call, set[torch.dtype]]] = []
        self._aliases: dict[Location, tuple[Tensor, int]] = {}
        self._returned = False  # any later call is a recomputation

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Enclose both the forward and the backward pass: a recomputation needs the same hooks."""
        with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
            for full_name, module in model.named_modules():
                name = plain_name(full_name)
                is_wrapped = name in self.trace.classes
                self.trace.classes[name] = type(module).__name__
                is_inside = bool(name) and name.rpartition(".")[0] in self.trace.unordered
                if is_inside or isinstance(module, Router | GroupedExperts):
                    self.trace.unordered.add(name)
                is_wanted = self.leaves or not name or any(True for _ in module.children())
                if is_wanted and not is_wrapped and not isinstance(module, torch.jit.ScriptModule):
                    enter, leave = partial(self._enter, name), partial(self._leave, name)
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def note(self, dtype: torch.dtype) -> None:
        """Take note that an operator has given a result in `dtype`."""
        if self._open:
            self._open[-1][1].add(dtype)

    def _enter(self, name: str, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        if not self._returned:
            self._counts[name] += 1
            call = (name, self._counts[name])
            self.trace.callers[call] = self._open[-1][0] if self._open else None
            self._open.append((call, set()))
        if not name or not torch.is_grad_enabled():
            return None
        aliases: dict[int, Tensor] = {}

        def alias(key: int | str, x: Any) -> Any:
            # A view of its own gets just this module's term of the gradient.
            if type(x) is not Tensor or not x.requires_grad or x.layout != torch.strided:
                return x
            if _is_transformed(x):
                return x
            if id(x) not in aliases:
                aliases[id(x)] = view = x.view_as(x)
                if not self._returned:
                    location = Location("input gradient", name, input_name(key), self._counts[name])
                    self._aliases[location] = view, version_of(view)
                    view.register_hook(partial(self._keep_gradient, location))
            return aliases[id(x)]

        positional = tuple(alias(position, x) for position, x in enumerate(args))
        return positional, {key: alias(key, x) for key, x in kwargs.items()}

    def _leave(self, name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        # Also while recomputing: a selective checkpoint expects the same operators again.
        found = named_tensors(output, "output", objects=True)
        copies = {part: _copy(x) for part, x in found.items() if not _is_transformed(x)}
        if self._returned:
            return
        (_, count), computed = self._open.pop()
        returned = {x.dtype for x in found.values()}
        if earlier := self.trace.dtypes.get(name):
            returned.add(getattr(torch, earlier.returned))
            computed.add(getattr(torch, earlier.computed))
        self.trace.dtypes[name] = Dtypes(*(dtype_name(coarsest(d)) for d in (returned, computed)))
        self.trace.values |= {
            Location("output", name, part, count): x for part, x in copies.items()
        }
        if self._open:
            self._open[-1][1].update(computed)
        elif not name:
            self._end_forward()

    def _end_forward(self) -> None:
        self._returned = True
        for location, (view, version) in self._aliases.items():
            if (
                version_of(view) == version
            ):  # after a write in place, the gradient bypasses the view
                self.trace.values[location] = torch.zeros(
                    view.shape, dtype=view.dtype, device="cpu"
                )
        self._aliases.clear()

    def _keep_gradient(self, location: Location, gradient: Tensor | None) -> None:
        if gradient is not None and location in self.trace.values:
            self.trace.values[location] = _copy(gradient)


def _is_transformed(x: Tensor) -> bool:
    """Inside `torch.vmap` or `torch.func.jvp`, a tensor has no meaning once that call returns."""
    return torch.func.debug_unwrap(x, recurse=False) is not x


def _copy(x: Tensor) -> Tensor:
    return x.detach().to_dense().to("cpu", copy=True)
