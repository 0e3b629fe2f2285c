"""What all model families have in common."""

from __future__ import annotations

import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from mindspeed_mm.checkpoint.file_keys import matches
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.replicated import ReplicatedInputs

from ._blocks import Blocks
from ._config import ModelConfig
from ._inputs import check_shapes
from ._saving import save_pretrained
from .building import fill_materialized
from .common.tiles import set_tile_tokens
from .entry import compare_inputs

M = TypeVar("M", bound="PretrainedModel")


class PretrainedModel(ParallelLayer):
    """A model that stands in for the transformers or diffusers class of the same name.

    Its inputs and outputs are whole, and the same on all ranks of a replica.

    Attributes:
        config: a subclass annotates it with its own type of config.
        generation_config: the contents of the generation_config.json that came with the weights.
        library: whose folders it writes, "transformers" or "diffusers".
        config_section: the key of its own options in the config of a model that it is part of.
        ignored_keys: patterns of keys that a file may hold although nothing reads them.
        keep_in_float32: patterns of parameters that never take a narrower dtype.
        optional_modules: submodules that become None if a file has none of their weights.
    """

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
        return typing.get_type_hints(cls)["config"]

    @classmethod
    def from_pretrained(
        cls: type[M],
        name_or_folder: str | os.PathLike[str],
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> M:
        """Call `mindspeed_mm.models.from_pretrained` with this class as the architecture."""
        from .resolving import from_pretrained

        return typing.cast(M, from_pretrained(name_or_folder, dtype, architecture=cls, **options))

    @classmethod
    def from_config(
        cls: type[M], config: Any, dtype: torch.dtype | None = None, **options: Any
    ) -> M:
        """Call `mindspeed_mm.models.from_config` with this class as the architecture."""
        from .resolving import from_config

        return typing.cast(M, from_config(config, dtype, architecture=cls, **options))

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        *,
        dtype: torch.dtype | None = None,
        variant: str | None = None,
        max_shard_size: int | str | None = None,
    ) -> None:
        """Write a folder that transformers or diffusers loads. All ranks must call this.

        LoRA adapters are merged in the files, and the model stays as it is. The tokenizer,
        processor and generation settings that came with the weights are written too.

        Args:
            dtype: what to convert the weights to. None keeps theirs.
            variant: goes into the files' names, as in "model.fp16.safetensors".
            max_shard_size: the most bytes of a file, or a text such as "5GB". None writes one file.
        """
        save_pretrained(self, Path(folder).expanduser(), dtype, variant, max_shard_size)

    def _describing_config(self) -> dict[str, Any]:
        """Return the config, with what the user has changed in the modules since."""
        return self.config.to_dict()

    def _load_stored_weights(self) -> None:
        """For `parallel.materialize`, after `from_pretrained(device="meta")`."""
        fill_materialized(self)

    def gradient_checkpointing_enable(self, *, keep_attention: bool = False) -> None:
        """Run each block again in backward, instead of saving its activations.

        Args:
            keep_attention: whether to save one more activation a block, and skip attention then.
        """
        for blocks in self._block_lists():
            blocks.recomputes, blocks.keep_attention = True, keep_attention

    def gradient_checkpointing_disable(self) -> None:
        for blocks in self._block_lists():
            blocks.recomputes = False

    # The names in diffusers
    enable_gradient_checkpointing = gradient_checkpointing_enable
    disable_gradient_checkpointing = gradient_checkpointing_disable

    @property
    def is_gradient_checkpointing(self) -> bool:
        return any(blocks.recomputes for blocks in self._block_lists())

    def _block_lists(self) -> list[Blocks]:
        return [module for module in self.modules() if isinstance(module, Blocks)]

    def set_tile_tokens(self, tile_tokens: int | None) -> None:
        """Compute feed-forwards and the loss on this many tokens at a time, or with None on all."""
        set_tile_tokens(self, tile_tokens)

    @property
    def dtype(self) -> torch.dtype:
        """That of the weights, apart from the few that are kept in float32."""
        # Adapters may be wider than the weights, but they never come first.
        named = self.named_parameters()
        return next(p.dtype for key, p in named if not matches(key, self.keep_in_float32))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def accepts_loss_kwargs(self) -> bool:
        """Refuse transformers' `Trainer`, which reads this while it is built."""
        raise TypeError(
            f"transformers' Trainer cannot train this {type(self).__name__}: it gives each rank "
            "other samples, and saves keys that transformers does not load. Write the loop with "
            "parallel.reduce_gradients(model), as examples/finetune_smolvlm.py does. Without "
            "tensor parallelism, accelerate's Accelerator works too. See docs/fine-tuning.md."
        )

    def __dir__(self) -> list[str]:
        # Tools such as `inspect.getmembers` read every attribute that is listed.
        return [name for name in super().__dir__() if name != "accepts_loss_kwargs"]

    def check_inputs(self, **inputs: tuple[Tensor | None, str]) -> dict[str, int]:
        """Check `name=(tensor, "b 3 h w")` on all ranks of the replica; return the axes' sizes."""
        if self._stored:
            raise RuntimeError("The weights are not read yet. Call parallel.materialize(model).")
        compare_inputs(self, {name: x for name, (x, _) in inputs.items()})
        return check_shapes(inputs)
