"""The state of a model, on which its loader works."""

from __future__ import annotations

import typing
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from mindspeed_mm.checkpoint.file_keys import matches
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.replicated import ReplicatedInputs

from ._config import ModelConfig


class ModelBase(ParallelLayer):
    """The part of `PretrainedModel` that its own methods are built on. See there."""

    config: Any
    library: ClassVar[str] = "transformers"
    config_section: ClassVar[str | None] = None
    ignored_keys: ClassVar[tuple[str, ...]] = ()
    keep_in_float32: ClassVar[tuple[str, ...]] = ()
    optional_modules: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        config: ModelConfig,
        parallel: ParallelContext | None = None,
        *,
        sequence_dim: int = 0,
    ) -> None:
        super().__init__(parallel, sequence_dim=sequence_dim)
        if not isinstance(config, ModelConfig):
            raise TypeError(
                f"config is a {type(config).__module__}.{type(config).__name__}. Build the model "
                f"with {type(self).__name__}.from_config(config)."
            )
        self.config = config
        self.generation_config: dict[str, Any] | None = None
        self._origin: tuple[str, str] | None = None  # what `from_pretrained` was asked for
        self._companions: dict[str, bytes] = {}
        self._stored: Mapping[str, Tensor] = {}  # what `materialize` has yet to read
        self._replicated_inputs = ReplicatedInputs()

    @classmethod
    def config_class(cls) -> type[ModelConfig]:
        """Return the class with which this one annotates `config`."""
        hint = typing.get_type_hints(cls)["config"]
        if not (isinstance(hint, type) and issubclass(hint, ModelConfig)):
            raise TypeError(
                f"{cls.__name__} does not say which config it takes. Write `config: MyConfig` in "
                "its body, with a subclass of ModelConfig."
            )
        return hint

    @property
    def dtype(self) -> torch.dtype:
        """That of the weights, apart from the few that are kept in float32."""
        # Adapters may be wider than the weights, but they never come first.
        named = self.named_parameters()
        return next(p.dtype for key, p in named if not matches(key, self.keep_in_float32))

    @property
    def device(self) -> torch.device:
        """That of the weights."""
        return next(self.parameters()).device

    def _describing_config(self) -> dict[str, Any]:
        """Return the config, with what the user has changed in the modules since."""
        return self.config.to_dict()
