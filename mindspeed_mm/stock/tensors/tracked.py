"""The tensor subclasses that flow through a parallelized model. Internal."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from mindspeed_mm.backends.torch_internals import not_compiled, pytree, without_dispatch_modes
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.mesh.group import Group

from .aliases import Aliases
from .ledger import Ledger
from .ownership import Ownership

T = TypeVar("T", bound="Tracked")

REMEDY = (
    "Give it mindspeed_mm.stock.replicate(x) in place of x. Without editing the model, you can do "
    "that in a forward pre-hook of the module around it."
)


class Dispatcher(Protocol):
    """Runs the operators of one model."""

    parallel: ParallelContext
    ledger: Ledger

    def dispatch(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict) -> Any: ...


class Tracked(Tensor):
    """A tensor whose every use we see. This class is replicated, and is a view of a sharded one.

    To autograd, to checkpointing and to FSDP, it is a view of `local`. The rules compute on
    `local`.
    """

    dispatcher: Dispatcher
    aliases: Aliases
    _local: Tensor | None

    @classmethod
    def around(cls: type[T], local: Tensor, dispatcher: Dispatcher, aliases: Aliases) -> T:
        x = local.as_subclass(cls)
        x._local, x.dispatcher, x.aliases = local, dispatcher, aliases
        return x

    @property
    def local(self) -> Tensor:
        """What this rank holds, as a plain tensor."""
        if self._local is None:
            with torch.enable_grad():
                self._local = self._unwrapped()
        return self._local

    @property
    def described(self) -> Tensor:
        """The plain tensor that answers questions about the dtype, the device and autograd."""
        return self.local

    def for_autograd(self: T) -> T:
        """Return a twin whose `local` will follow the history that autograd is about to give it."""
        with without_dispatch_modes():
            twin = self._unwrapped().detach().as_subclass(type(self))
        vars(twin).update(vars(self), _local=None)
        return twin

    def _unwrapped(self) -> Tensor:
        with without_dispatch_modes():
            return self.as_subclass(Tensor)

    @classmethod
    @not_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return tracked_in(args, kwargs)[0].dispatcher.dispatch(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Only code that bypasses `__torch_function__` gets here. It would see the local slice."""
        x = next(leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tracked))
        if func is torch.ops.aten.detach.default:  # autograd restores a saved tensor
            return x.for_autograd()
        with x.dispatcher.ledger.calling(str(func)):
            return x.dispatcher.ledger.refuse(
                "was called on a sharded tensor from C++ or TorchScript, which would see only this "
                f"rank's slice. {REMEDY}"
            )


class Sharded(Tracked):
    """Holds this rank's positions of one dim, and shows the full shape."""

    sharded_dim: int
    ownership: Ownership
    _shape: torch.Size

    @classmethod
    def of(
        cls,
        local: Tensor,
        dim: int,
        ownership: Ownership,
        dispatcher: Dispatcher,
        aliases: Aliases | None = None,
    ) -> Sharded:
        x = cls.around(local, dispatcher, aliases or Aliases())
        shape = list(local.shape)
        shape[dim] = ownership.length
        x.sharded_dim, x.ownership, x._shape = dim, ownership, torch.Size(shape)
        return x

    def result(
        self,
        local: Tensor,
        dim: int | None = None,
        ownership: Ownership | None = None,
        aliases: Aliases | None = None,
    ) -> Sharded:
        """Wrap an operator's local result. It is sharded like this tensor unless you say otherwise.

        Args:
            aliases: this tensor's for a view, or their `relative` if it may not be one on a rank.
        """
        dim = self.sharded_dim if dim is None else dim
        return Sharded.of(local, dim, ownership or self.ownership, self.dispatcher, aliases)

    @property
    def group(self) -> Group:
        return self.dispatcher.parallel.groups.cp

    @property
    def length(self) -> int:
        """The full size of the sharded dim."""
        return self.ownership.length

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self._shape)

    def dim(self) -> int:
        return len(self._shape)

    def size(self, dim: int | None = None) -> Any:
        return self._shape if dim is None else self._shape[dim]

    def __len__(self) -> int:
        return self._shape[0]

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        """It shows no values, so that one rank can print it alone."""
        return (
            f"<tensor of shape {list(self._shape)} and {self.local.dtype}, whose dim "
            f"{self.sharded_dim} is sharded as {list(self.ownership.partition.sizes)}>"
        )

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)


def tracked_in(args: Sequence[Any], kwargs: dict[str, Any] | None) -> list[Tracked]:
    """Return the tracked tensors of a call. torch looks for them one list deep, and so do we."""
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, Tracked):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tracked)]
    return found or [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tracked)]
