"""The three parts of an attention layer, as `route` sees them.

A part computes; the route decides when, and sends. Shapes: s tokens, b batch, d width, h heads,
e head size.

Internal.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from mindspeed_mm.parallel.context import ParallelContext
from mindspeed_mm.parallel.exchanges.exchange import Exchange
from mindspeed_mm.parallel.exchanges.steps import Steps, TokenWise
from mindspeed_mm.parallel.exchanges.tokens import TokenLayout
from mindspeed_mm.parallel.partition import Span

from .heads import Heads

# SIDE is the feed-forward branch of a single-stream block. It reads the same gathered tokens,
# passes attention by, and joins attention's result in the output projection.
QUERY, KEY, VALUE, SIDE = range(4)
ROLES = (QUERY, KEY, VALUE)


class Matmuls(NamedTuple):
    """The input projections, in the form in which this rank can compute them.

    Attributes:
        full: `Projections.project`, for use after the gathers' waits.
        pieces: for each role, a matmul for each group of heads or one for all. None if a module has
            to be called on its full input, as one with a hook has.
    """

    full: Callable[..., Sequence[Tensor]]
    pieces: Sequence[Sequence[TokenWise]] | None


class Projections(Protocol):
    """From one stream's tokens to its queries, keys and values, with their norm and RoPE.

    Attributes:
        layouts: where the tokens of the queries are and, if they have their own, of the keys.
    """

    parallel: ParallelContext
    heads: Heads
    layouts: list[TokenLayout]
    has_side: bool

    def reduces(self) -> bool:
        """Say whether `prepare` has a collective, for queries and for keys."""

    def project(self, *gathered: Tensor) -> Sequence[Tensor]:
        """Map the CP chunks of the tokens to three of [s/cp, b, h/tp, e], and the side if any."""

    def goes_by_group(self) -> bool:
        """Say whether `matmuls` will have pieces for each group, in all three roles."""

    def matmuls(self, groups: Sequence[Heads], in_flight: bool) -> Matmuls:
        """Read the weights. `in_flight` says that the gathers have begun, and go in steps."""

    def prepare(
        self, role: int, heads: Heads, x: Tensor, meanwhile: Callable[[], object] | None = None
    ) -> Tensor:
        """Turn a matmul's result into heads. A collective in it overlaps `meanwhile`."""


@dataclass
class Input:
    """A stream's projections, and this rank's [s, b, d] for each of their layouts.

    The two are apart because a checkpoint keeps the part until backward, and must be able to drop
    the tokens.
    """

    part: Projections
    tokens: Sequence[Tensor]


class Gate(NamedTuple):
    """The last `width` features of each query head, which act on the head's result.

    They stay on their rank while the other features are attended.

    Attributes:
        apply: maps the result, [s/cp, b, h/tp, e], and those features to the gated result.
    """

    width: int
    apply: Callable[[Tensor, Tensor], Tensor]


class Core:
    """From queries, keys and values to attention's result. This one sends nothing by the route.

    Attributes:
        groups: the slices of this rank's heads that are attended one after another.
        recomputes: whether backward computes each group again.
        gate: what the route splits off the queries before they come to `exchanges` and `attend`.
    """

    recomputes = False
    gate: Gate | None = None

    def __init__(self, heads: Heads, function: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        self.groups: Sequence[Heads] = (heads,)
        self._function = function

    def exchanges(self, heads: Heads) -> tuple[Exchange, Exchange] | None:
        """Return what brings a group's queries, and its keys or values, to `attend`."""
        return None

    def attend(self, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self._function(q, k, v)

    def can_attend_rows(self, rows: Sequence[Span]) -> bool:
        """Say whether these queries of the CP chunk can be attended alone, at no extra cost."""
        return False

    def attend_rows(self, rows: Sequence[Span], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        raise NotImplementedError


class Output(Protocol):
    """From one stream's attended heads to this rank's tokens of the layer's result."""

    @property
    def layout(self) -> TokenLayout: ...

    def project(self, features: Tensor) -> Tensor:
        """Project [s/cp, b, h/tp e], with the sum over the TP ranks in the steps of `steps`."""

    def steps(self, like: Tensor) -> Steps:
        """Return the steps of the reduce-scatter, for tokens with the batch of [s, b, d]."""

    def is_plain(self) -> bool:
        """Say whether `matmuls` may take the place of `project`, which a hook forbids."""

    def matmuls(self, groups: Sequence[Heads]) -> Sequence[Accumulating]:
        """Return a matmul for each group's features, and one for the side's if there is one."""

    def complete(self, total: Tensor) -> Tensor:
        """Turn the reduce-scattered sum of the matmuls into what `project` returns."""


class Accumulating(Protocol):
    def __call__(self, x: Tensor, total: Tensor | None = None) -> Tensor:
        """Multiply, and add the result to an earlier one."""
