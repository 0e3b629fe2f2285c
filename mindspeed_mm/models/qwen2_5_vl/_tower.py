"""The vision tower of Qwen2.5-VL: all images packed into one sequence, attended in windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from mindspeed_mm.models import Blocks
from mindspeed_mm.models.common.merging import PatchMerger
from mindspeed_mm.models.common.patch_grids import Grid, check_patches
from mindspeed_mm.models.common.patches import PatchEmbedding
from mindspeed_mm.models.common.transformer import TransformerLayer
from mindspeed_mm.models.llama.config import GATED
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.parallel.layer import ParallelLayer

from ._config import VisionConfig
from ._geometry import sort_into_windows


class VisionTower(ParallelLayer):
    file_names: ClassVar = {
        "patch_embed": "patch_embed.proj",
        "attn.proj_qkv": "attn.qkv",
        "attn.proj_out": "attn.proj",
        "mlp.net.0.proj": "mlp.up_proj + mlp.gate_proj",
        "mlp.net.2": "mlp.down_proj",
        "merger.norm": "merger.ln_q",
        "merger.mlp.net.0.proj": "merger.mlp.0",
        "merger.mlp.net.2": "merger.mlp.2",
    }

    def __init__(self, config: VisionConfig, *, parallel: ParallelContext | None = None) -> None:
        super().__init__(parallel)
        self.config, self.rope = config, config.build_rope()
        self.patch_embed = PatchEmbedding(
            config.in_channels, config.hidden_size, config.patch, bias=False, parallel=self.parallel
        )
        self.blocks = Blocks(
            TransformerLayer(
                config.hidden_size,
                config.num_heads,
                config.intermediate_size,
                norm_type="rmsnorm",
                activation_fn=GATED[config.hidden_act],
                fused_qkv=True,
                rope=self.rope,
                **self.layer_options,
            )
            for _ in range(config.depth)
        )
        self.merger = PatchMerger(
            config.hidden_size,
            config.out_hidden_size,
            config.spatial_merge_size,
            **self.layer_options,
        )

    def forward(self, patches: Tensor, grids: Sequence[Grid]) -> Tensor:
        """Map the processor's [patches, values] to [tokens, d]. Both are replicated."""
        check_patches(patches, grids)
        config, parallel, device = self.config, self.parallel, patches.device
        merge, dtype = config.spatial_merge_size, self.patch_embed.weight.dtype
        windows = sort_into_windows(grids, merge, config.window_size // config.patch_size // merge)
        tokens = parallel.partition(len(windows.cells))
        partition = tokens.scaled(merge**2)  # no cell is split between ranks

        cells = parallel.split_sequence(windows.cells, 0, partition=tokens).to(device)
        own = patches.unflatten(0, (-1, merge**2))[cells].flatten(0, 1)
        x = self.patch_embed(own.to(dtype))[:, None]
        coordinates = parallel.split_sequence(windows.coordinates, 0, "cp", partition=partition)
        table = self.rope.table(coordinates.to(device), torch.promote_types(dtype, torch.float32))
        for index, block in enumerate(self.blocks.calls()):
            whole_frames = index in config.fullatt_block_indexes
            borders = windows.frame_borders if whole_frames else windows.window_borders
            x = block(x, None, table, cu_seqlens=borders, partition=partition)
        x = parallel.gather_sequence(self.merger(x, partition=partition), 0, partition=tokens)
        return x[windows.cells.argsort().to(device), 0]
