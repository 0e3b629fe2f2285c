"""Keep a tied weight one parameter where torch would make it two."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mindspeed_mm.backends.tracing import has_values
from mindspeed_mm.parallel.parameters.weights import local_piece

M = TypeVar("M", bound="TiedWeight")


@dataclass(eq=False)
class _Tie:
    # The layers' tables of parameters. The layers themselves would form a cycle of references,
    # which keeps the weight in memory after the model is deleted.
    tables: list[dict[str, Any]]
    # Which load has last assigned the weight, known by its list of errors, and under which key
    assigned_by: tuple[list[str], str] | None = None

    def replace(self, old: nn.Parameter, new: nn.Parameter) -> None:
        for table in self.tables:
            if table.get("weight") is old:
                table["weight"] = new


class TiedWeight(nn.Module):
    """A layer whose `weight` stays tied through conversions and `load_state_dict(assign=True)`.

    Both replace the parameter of each layer on its own. torch has no hook for a conversion, and
    none that sees a load's old and new parameter, so this overrides its two private methods.
    Assigning another parameter to `weight` unties the layer, as in torch.
    """

    weight: nn.Parameter
    _tie: _Tie | None = None

    def _tie_to(self, other: TiedWeight) -> None:
        self.weight = other.weight
        self._tie = other._tie = other._tie or _Tie([other._parameters])
        self._tie.tables.append(self._parameters)

    def _apply(self: M, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> M:
        old = self._parameters.get("weight")
        super()._apply(fn, recurse)
        if self._tie is not None and old is not None:
            self._tie.replace(old, self.weight)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        old, tie, errors = self._parameters.get("weight"), self._tie, rest[-1]
        is_tied = tie is not None and sum(t.get("weight") is old for t in tie.tables) > 1
        super()._load_from_state_dict(state, prefix, *rest)
        if tie is None or old is None or not is_tied or self.weight is old:
            return
        if tie.assigned_by is None or tie.assigned_by[0] is not errors:
            tie.assigned_by = errors, f"{prefix}weight"
            tie.replace(old, self.weight)
            return
        # The first layer's parameter stays, because FSDP has taken note of it.
        given, self.weight = self.weight, old
        if _differ(local_piece(given), local_piece(old)):
            warnings.warn(
                f"{prefix}weight is tied to {tie.assigned_by[1]}, but the state dict gives it "
                "other values, which are dropped. To load both, build the model untied, with "
                "overrides={'tie_word_embeddings': False} or without tied_to.",
                stacklevel=2,
            )


def _differ(first: Tensor, second: Tensor) -> bool:
    return has_values(first) and has_values(second) and not torch.equal(first.to(second), second)
