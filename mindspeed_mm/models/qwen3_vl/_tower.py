"""The vision tower of Qwen3-VL: all frames packed into one sequence, read at several depths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindspeed_mm.models import Blocks
from mindspeed_mm.models.common.merging import PatchMerger
from mindspeed_mm.models.common.patch_grids import Grid, check_patches, frame_borders
from mindspeed_mm.models.common.patches import PatchEmbedding
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.parallel import ParallelContext, Partition
from mindspeed_mm.parallel.layer import ParallelLayer

from ._geometry import place_patches
from .config import VisionConfig


class _Merger(PatchMerger):
    file_names: ClassVar = {"mlp.net.0.proj": "linear_fc1", "mlp.net.2": "linear_fc2"}

    def forward(self, x: Tensor, *, partition: Partition | None = None) -> Tensor:
        """Map [patches, 1, dim] to [tokens, d]. FSDP warns of a unit that returns a view."""
        return super().forward(x, partition=partition)[:, 0].clone()


class VisionTower(ParallelLayer):
    file_names: ClassVar = {
        "positions": "pos_embed.weight",
        "patch_embed": "patch_embed.proj",
        "attn.proj_qkv": "attn.qkv",
        "attn.proj_out": "attn.proj",
        "mlp.net.0.proj": "mlp.linear_fc1",
        "mlp.net.2": "mlp.linear_fc2",
    }

    def __init__(self, config: VisionConfig, *, parallel: ParallelContext | None = None) -> None:
        super().__init__(parallel)
        self.config, self.rope, dim = config, config.build_rope(), config.hidden_size
        self.positions = nn.Parameter(
            torch.empty(config.num_position_embeddings, dim, dtype=self.parallel.params_dtype)
        )
        self.patch_embed = PatchEmbedding(
            config.in_channels, dim, config.patch, parallel=self.parallel
        )
        self.blocks = Blocks(
            TransformerLayer(
                dim,
                config.num_heads,
                config.intermediate_size,
                activation_fn=config.hidden_act,
                fused_qkv=True,
                rope=self.rope,
                **self.layer_options,
            )
            for _ in range(config.depth)
        )
        sizes = dim, config.out_hidden_size, config.spatial_merge_size
        self.merger = _Merger(*sizes, norm_type="layernorm", **self.layer_options)
        self.deepstack_merger_list = nn.ModuleList(
            _Merger(*sizes, norm_type="layernorm", norm_after_merge=True, **self.layer_options)
            for _ in config.deepstack_visual_indexes
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.positions, std=self.parallel.settings.init_method_std)

    def forward(self, patches: Tensor, grids: Sequence[Grid]) -> tuple[Tensor, ...]:
        """Map the processor's [patches, values] to [tokens, d]. Both are replicated.

        DeepStack's features follow in the result. They stay sharded, as [tokens/(cp tp), d].
        """
        check_patches(patches, grids)
        config, parallel, device = self.config, self.parallel, patches.device
        merge, dtype = config.spatial_merge_size, self.patch_embed.weight.dtype
        precise = torch.promote_types(dtype, torch.float32)
        tokens = parallel.partition(len(patches) // merge**2)
        partition = tokens.scaled(merge**2)  # no cell is split between ranks

        def own(x: Tensor) -> Tensor:
            return parallel.split_sequence(x, 0, partition=partition).to(device)

        places = place_patches(grids, merge, config.learned_side, precise)
        x = self.patch_embed(own(patches).to(dtype))
        x = (x + self._resampled(own(places.neighbours), own(places.shares)).to(x.dtype))[:, None]

        coordinates = parallel.split_sequence(places.coordinates, 0, "cp", partition=partition)
        table, borders = self.rope.table(coordinates.to(device), precise), frame_borders(grids)
        mergers = dict(
            zip(config.deepstack_visual_indexes, self.deepstack_merger_list, strict=True)
        )
        deep = []
        for index, block in enumerate(self.blocks.calls()):
            x = block(x, None, table, cu_seqlens=borders, partition=partition)
            if index in mergers:
                deep.append(mergers[index](x, partition=partition))
        x = parallel.gather_sequence(self.merger(x, partition=partition), 0, partition=tokens)
        return x, *deep

    def _resampled(self, neighbours: Tensor, shares: Tensor) -> Tensor:
        """Mix the learned positions, [patches, 4], into [patches, dim] in the dtype of `shares`."""
        around = F.embedding(neighbours, self.positions.to(shares.dtype))
        return (around * shares[..., None]).sum(1)
