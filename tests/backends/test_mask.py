import random

import pytest
import torch

from mindspeed_mm.backends import AttentionMask
from tests.backends.cases import random_mask
from tests.reference import visible_keys


def test_blocks_and_counts_agree_with_the_mask_written_out():
    rng = random.Random(0)
    for _ in range(2000):
        sq, sk = rng.randint(0, 10), rng.randint(0, 10)
        mask = random_mask(rng, sq, sk, tensors=False)
        whole = visible_keys(mask, sq, sk)
        assert mask.visible(sq, sk) == whole.sum()
        rows, columns = (range(*sorted(rng.choices(range(n + 1), k=2))) for n in (sq, sk))
        expected = whole[rows.start : rows.stop, columns.start : columns.stop]
        block = mask.block(rows, columns, sq, sk)
        if not expected.any():
            assert block is None
        elif expected.all():
            assert block == AttentionMask()
        else:
            assert torch.equal(visible_keys(block, len(rows), len(columns)), expected)


def test_a_causal_diagonal_block_is_plainly_causal():
    mask = AttentionMask(after=0, segments=((0, 4, 12), (0, 4, 12)))
    assert mask.block(range(4, 8), range(4, 8), 12, 12) == AttentionMask(after=0)


def test_cuts_leave_broadcast_axes_alone():
    full, padding = torch.randn(2, 4, 5, 6), torch.randn(2, 1, 1, 6)
    for tensor, expected in ((full, full[:, 1:3, 2:4, 3:]), (padding, padding[..., 3:])):
        cut = AttentionMask(tensor).heads(range(1, 3)).block(range(2, 4), range(3, 6), 5, 6)
        assert torch.equal(cut.tensor, expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: AttentionMask(torch.zeros(2, 5)), r"\[2, 5\]"),
        (lambda: AttentionMask(torch.ones(2, 1, 1, 5).long()), "torch.int64.*mask == 0"),
        (lambda: AttentionMask(segments=((3, 8), (3, 8))), r"start at 0.*\(3, 8\)"),
        (lambda: AttentionMask(segments=((0, 5, 3), (0, 1, 2))), "never fall"),
        (lambda: AttentionMask(segments=((0, 3), (0, 1, 2))), "equally long"),
        (lambda: AttentionMask().block(range(5), range(2), 4, 4), r"below 4, not range\(0, 5\)"),
    ],
)
def test_wrong_masks_are_refused(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
