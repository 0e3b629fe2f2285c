"""Keep rounding from changing which experts a token picks.

Two runs of a correct mixture can decide a near tie differently, and that token's result is then
another altogether. So a router that gives a token the reference's scores, but for rounding, chooses
from the reference's. The choice is still its own code, and the weights are still its own scores.

Internal.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from mindspeed_mm.models.common.moe import Router, Routing

from .dtypes import coarsest, tolerance_for
from .locations import plain_name

Scores = Mapping[str, list[Tensor]]  # by router: `[tokens, experts]` of each of its calls

_ROUNDINGS = 4  # a router's input has passed other layers
_TOKENS_AT_ONCE = 1024


@contextmanager
def noting_scores(model: nn.Module) -> Iterator[Scores]:
    """Yield the scores that the model's routers give inside the block."""
    scores: dict[str, list[Tensor]] = defaultdict(list)

    def note(name: str, _module: nn.Module, _args: object, routing: Routing) -> None:
        scores[name].append(routing.scores.detach().cpu())

    with ExitStack() as hooks:
        for name, router in _routers(model):
            hooks.enter_context(router.register_forward_hook(partial(note, name)))
        yield scores


def break_ties_like(reference: Scores, model: nn.Module) -> None:
    """From now on, let the model's routers decide near ties as those of the reference did."""
    for name, router in _routers(model):
        if name in reference and len(known := torch.cat(reference[name])):
            router.choose = partial(_choose, router.choose, router, known)  # type: ignore[method-assign]


def _routers(model: nn.Module) -> list[tuple[str, Router]]:
    return [(plain_name(name), x) for name, x in model.named_modules() if isinstance(x, Router)]


def _choose(
    choose: Callable[[Tensor], Tensor], router: Router, known: Tensor, scores: Tensor
) -> Tensor:
    """A token is known by its scores, since its place in the list depends on the layout."""
    kind, dtypes = scores.device.type, [router.weight.dtype]
    dtypes += [torch.get_autocast_dtype(kind)] if torch.is_autocast_enabled(kind) else []
    limit = _ROUNDINGS * tolerance_for([coarsest(dtypes)])
    own, known = scores.cpu(), known.to(scores.dtype)
    gaps = (torch.cdist(part, known, p=torch.inf) for part in own.split(_TOKENS_AT_ONCE))
    nearest = known[torch.cat([gap.argmin(1) for gap in gaps])]
    is_same = (own - nearest).abs().amax(1) <= limit * nearest.amax(1)
    return choose(torch.where(is_same[:, None], nearest, own).to(scores.device))
