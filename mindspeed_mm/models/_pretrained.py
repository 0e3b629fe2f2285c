"""`PretrainedModel`, with the functions that make one."""

from __future__ import annotations

import json
import os
import typing
import warnings
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mindspeed_mm.checkpoint.file_keys import matches
from mindspeed_mm.checkpoint.files import open_together, open_weights
from mindspeed_mm.checkpoint.ranks import host_group
from mindspeed_mm.checkpoint.weight_files import WeightNames, find_weights
from mindspeed_mm.parallel import ParallelContext, get_parallel_context
from mindspeed_mm.parallel.mesh.agreement import require_same

from ._base import ModelBase
from ._blocks import Blocks
from ._inputs import check_shapes
from ._saving import save_pretrained
from ._source import Hub, find_source
from .building import build_empty, build_fresh, fill, fill_materialized
from .common.lora import load_adapter
from .common.tiles import set_tile_tokens
from .entry import compare_inputs
from .resolving import choose, in_authors_format, resolve_config, values_of, warn_of_unknown_keys

M = TypeVar("M", bound="PretrainedModel")


class PretrainedModel(ModelBase):
    """A model that stands in for the transformers or diffusers class of the same name.

    Its inputs and outputs are full tensors, the same on all ranks of a replica. It shards the
    tokens inside.

    A subclass annotates `config` with its own `ModelConfig`. Its constructor takes
    `(config, *, parallel=None)`, and passes both on to this one. If it holds parameters directly,
    it initialises them in `reset_parameters`. Any of its modules may have a table `file_names`,
    which maps the names of its weights to those in files.

    Args:
        config: the typed config. To build from a dict or a file, use `from_config`.
        parallel: the context to bind; the current one if None.
        sequence_dim: the axis of the tokens inside the model, for `layer_options`.

    Attributes:
        config: the model's options.
        parallel: its context.
        generation_config: the contents of the generation_config.json that came with the weights.
        library: whose folders it writes, "transformers" or "diffusers".
        config_section: the key of its own options in the config of a model that it is part of.
        ignored_keys: patterns of keys that a file may hold although nothing reads them.
        keep_in_float32: patterns of parameters that never take a narrower dtype.
        optional_modules: submodules that become None if a file has none of their weights.
    """

    @classmethod
    def from_pretrained(
        cls: type[M],
        name_or_folder: str | os.PathLike[str],
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> M:
        """Call `mindspeed_mm.models.from_pretrained` with this class as the architecture."""
        return typing.cast(M, from_pretrained(name_or_folder, dtype, architecture=cls, **options))

    @classmethod
    def from_config(
        cls: type[M], config: Any, dtype: torch.dtype | None = None, **options: Any
    ) -> M:
        """Call `mindspeed_mm.models.from_config` with this class as the architecture."""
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
        """Undo `gradient_checkpointing_enable`."""
        for blocks in self._block_lists():
            blocks.recomputes = False

    # The names in diffusers
    enable_gradient_checkpointing = gradient_checkpointing_enable
    disable_gradient_checkpointing = gradient_checkpointing_disable

    @property
    def is_gradient_checkpointing(self) -> bool:
        """Whether the blocks run again in backward."""
        return any(blocks.recomputes for blocks in self._block_lists())

    def _block_lists(self) -> list[Blocks]:
        return [module for module in self.modules() if isinstance(module, Blocks)]

    def set_tile_tokens(self, tile_tokens: int | None) -> None:
        """Compute feed-forwards and the loss on this many tokens at a time, or with None on all.

        Mixtures of experts have no tiles, and stay as they are.
        """
        set_tile_tokens(self, tile_tokens)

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
        """Check the shapes of a call's tensors, and return the size of each named axis.

        Each keyword is `name=(tensor, pattern)`, and a tensor that is None is skipped. A pattern
        such as `"b 3 h w"` has a number or a name for each axis. A name stands for the same size in
        all inputs, and `|` separates alternatives. An error is raised on all ranks of the replica.
        """
        if self._stored:
            raise RuntimeError("The weights are not read yet. Call parallel.materialize(model).")
        compare_inputs(self, {name: x for name, (x, _) in inputs.items()})
        return check_shapes(inputs)


Architecture = str | type[PretrainedModel] | None


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    dtype: torch.dtype | None = None,
    *,
    subfolder: str | None = None,
    revision: str | None = None,
    architecture: Architecture = None,
    overrides: Mapping[str, Any] | None = None,
    reinitialize: Sequence[str] = (),
    adapter: bool | None = None,
    variant: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool | None = None,
    torch_dtype: torch.dtype | None = None,
    quantization_config: None = None,
    device: str | torch.device | None = None,
    parallel: ParallelContext | None = None,
) -> PretrainedModel:
    """Load a model of transformers or diffusers, in eval mode. All ranks must call this.

    Each rank reads just its own slices, and an error on one rank is raised on all.

    Args:
        name_or_folder: a name on the Hugging Face Hub, or a folder that `save_pretrained` wrote.
        dtype: that of the parameters. None keeps the file's.
        subfolder: where the model lies. By default at the top or, in a pipeline, in "transformer".
        revision: a branch, tag or commit on the hub.
        architecture: the class to build, or its name, if not the one that the config names.
        overrides: options to change in the config, such as {"attention_dropout": 0.1}.
        reinitialize: submodules that get fresh weights, such as a classifier for other labels.
        adapter: whether to load a PEFT adapter that lies beside the weights. None warns of one.
        variant: which files to read, such as "fp16" for "model.fp16.safetensors".
        token: for a private repository on the hub, as in transformers.
        cache_dir: where the files of a name on the hub are kept.
        local_files_only: whether to use only the files that are in that cache.
        torch_dtype: diffusers' name for `dtype`.
        quantization_config: must be None, which is what diffusers' training scripts pass.
        device: where the weights go; the context's device if None. With "meta", nothing is read
            until `parallel.materialize(model)`, which may follow `parallel.fully_shard(model)`.
        parallel: the context to bind; the current one if None.
    """
    parallel = parallel or get_parallel_context()
    group = host_group(parallel)
    fresh = [reinitialize] if isinstance(reinitialize, str) else reinitialize
    if None not in (dtype, torch_dtype) and dtype != torch_dtype:
        raise ValueError(f"dtype={dtype} and torch_dtype={torch_dtype} differ. Give one of them.")
    dtype = dtype or torch_dtype
    if quantization_config is not None:
        raise ValueError("Quantised weights are not supported. Leave out quantization_config.")
    if adapter and str(device) == "meta":
        raise ValueError("adapter=True needs weights. Call load_adapter after materialize instead.")

    def weight_names(values: Mapping[str, Any]) -> WeightNames:
        return WeightNames(choose(values, architecture, overrides)[0].library, variant)

    hub = Hub(revision, token, cache_dir, local_files_only)
    source = find_source(name_or_folder, group, subfolder, hub, weight_names)
    found: list[tuple[PretrainedModel, Mapping[str, torch.Tensor]]] = []

    def prepare() -> dict[str, str]:
        found.clear()  # of an attempt that another job's save overtook
        cls, config = choose(source.config(), architecture, overrides)
        tensors = open_weights(find_weights(source.folder, WeightNames(cls.library, variant)))
        if foreign := [key for key in tensors if matches(key, config.authors_weights)]:
            raise in_authors_format(cls, "The file of weights", foreign)
        model = build_empty(cls, config, tensors, dtype, device, parallel, fresh)
        model.generation_config = source.generation_config()
        if group.rank == 0:  # the rank that writes them again
            model._companions = source.companions()
        model._origin = str(name_or_folder), cls.__name__
        found.append((model, tensors))
        checksum = f"{zlib.crc32(repr(config).encode()):08x}"
        return {"class": cls.__name__, "config's checksum": checksum, "dtype": str(model.dtype)}

    facts = open_together(group, source.folder, prepare)
    require_same(group, facts, "All ranks must load the same model.")
    model, tensors = found.pop()
    fill(model, tensors, fresh)
    warn_of_unknown_keys(model.config)
    if adapter:
        load_adapter(model, source.folder)
    elif adapter is None and source.has_adapter():
        warnings.warn(
            f"{name_or_folder} also holds a PEFT adapter, and only the base model was loaded. Pass "
            "adapter=True to load both, or adapter=False.",
            stacklevel=2,
        )
    if subfolder is None and source.has_second_transformer():
        warnings.warn(
            f"{name_or_folder} has two transformers, and only the first was loaded. Pass "
            "subfolder='transformer' for that one, and subfolder='transformer_2' for the other.",
            stacklevel=2,
        )
    return model


def from_config(
    config: Any,
    dtype: torch.dtype | None = None,
    *,
    subfolder: str | None = None,
    revision: str | None = None,
    architecture: Architecture = None,
    overrides: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    parallel: ParallelContext | None = None,
) -> PretrainedModel:
    """Build a model with fresh weights, which one seed makes the same in every layout.

    With `device="meta"`, or under `FakeTensorMode`, nothing is allocated. Other arguments are
    those of `from_pretrained`.

    Args:
        config: a dict, an object with `to_dict`, a JSON file, a folder or a name on the hub.
        dtype: that of the parameters; the context's `params_dtype` if None.
    """
    parallel = parallel or get_parallel_context()
    choices: dict[str, Any] = {"architecture": architecture, "overrides": overrides}
    cls, typed = resolve_config(config, parallel, subfolder=subfolder, revision=revision, **choices)
    warn_of_unknown_keys(typed)
    return build_fresh(cls, typed, dtype, device, parallel)


def from_transformers(
    model: nn.Module,
    dtype: torch.dtype | None = None,
    *,
    device: str | torch.device | None = None,
    parallel: ParallelContext | None = None,
) -> PretrainedModel:
    """Copy this rank's share of a transformers or diffusers model. The original stays as it is."""
    if isinstance(model, PretrainedModel) or not hasattr(model, "config"):
        raise TypeError(f"Pass a model of transformers or diffusers, not this {type(model)}.")
    cls, config = choose(values_of(model.config), type(model).__name__, None)
    parallel = parallel or get_parallel_context()
    tensors = model.state_dict()
    ours = build_empty(cls, config, tensors, dtype, device, parallel)
    fill(ours, tensors)
    if (generation := getattr(model, "generation_config", None)) is not None:
        ours.generation_config = json.loads(generation.to_json_string())
    return ours.train(model.training)
