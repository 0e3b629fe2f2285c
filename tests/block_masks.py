"""Seeded block masks, each with the same mask written out. They share no code with the package."""

import torch
from torch.nn.attention.flex_attention import BlockMask


def listed(blocks):
    """Return the counts and the indices of the True blocks. Unused entries hold anything."""
    order = (blocks + torch.rand(blocks.shape) / 2).argsort(dim=-1, descending=True)
    return blocks.sum(-1).int(), order.int()


def by_token(blocks, block_size, sq, sk):
    rows = blocks.repeat_interleave(block_size[0], 2)
    return rows.repeat_interleave(block_size[1], 3)[:, :, :sq, :sk]


def random_block_mask(
    batch, heads, sq, sk, sizes=(1, 2, 3, 5), whole_blocks=False, mod_disagrees=True, device="cpu"
):
    """Return a BlockMask and [b, h, sq, sk], True where it hides a key.

    Its `mask_mod` is noise that disagrees with the full and the hidden blocks, where it must not
    count. It may read the sample or the head although the blocks are the same for all.
    """

    def one_of(*values):
        return values[int(torch.randint(len(values), ()))]

    block_size = one_of(*sizes), one_of(*sizes)
    rows, columns = -(-sq // block_size[0]), -(-sk // block_size[1])
    draws = torch.rand(one_of(1, batch), one_of(1, heads), rows, columns)
    if one_of(False, True):  # neighbouring query blocks see the same
        draws = draws[:, :, torch.arange(rows) // 2]
    share = one_of(0.2, 0.5, 0.9)
    full = draws < share * (1 if whole_blocks else one_of(0, 0.5, 0.5))
    partial = (draws < share) & ~full
    noise = torch.rand(one_of(1, batch), one_of(1, heads), sq, sk) < 0.6
    in_full, in_partial = (by_token(blocks, block_size, sq, sk) for blocks in (full, partial))
    visible = in_full | (in_partial & noise)
    noise = noise if mod_disagrees else visible
    table, by_sample, by_head = noise.to(device), len(noise) > 1, noise.shape[1] > 1

    def mask_mod(sample, head, query, key):
        own = (sample if by_sample else 0) * table.shape[1] + (head if by_head else 0)
        return table.flatten()[(own * sq + query) * sk + key]

    lists = [*listed(partial), *listed(full)]
    if whole_blocks and one_of(False, True):  # as block-sparse models build it
        lists, mask_mod = listed(full), None
    mask = BlockMask.from_kv_blocks(
        *(x.to(device) for x in lists),
        BLOCK_SIZE=block_size,
        mask_mod=mask_mod,
        seq_lengths=(sq, sk),
    )
    return mask, ~visible.expand(batch, heads, sq, sk)


def blocks_of(counts, indices, columns):
    """Return [b, h, rows, columns]: how often a BlockMask's counts and indices list a block."""
    is_used = torch.arange(indices.shape[3]) < counts.cpu()[..., None]
    blocks = torch.zeros(*counts.shape, columns, dtype=torch.long)
    return blocks.scatter_add_(3, indices.cpu().long() * is_used, is_used.long())
