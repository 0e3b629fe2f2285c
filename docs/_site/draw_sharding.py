"""Draw the diagram of concepts.md: python docs/_site/draw_sharding.py docs/images/sharding.png"""

import sys

import matplotlib.pyplot as plt
from matplotlib.patches import Rectangle

from mindspeed_mm.parallel import Partition

TOKENS, HEADS, TP, CP = 10, 4, 2, 2
COLOURS = ["#9ecae1", "#fdd0a2", "#a1d99b", "#dadaeb"]
PANELS = [
    ("Between layers", "[s/(cp tp), b, d]"),
    ("Projections, QK norm, RoPE", "[s/cp, b, h/tp, e]"),
    ("Attention kernel (Ulysses)", "[s, b, h/(tp cp), e]"),
]
# The collective that leads to the next panel, and the one that leads back.
COLLECTIVES = [
    (
        "all-gather over TP,\nthen project q, k, v",
        "output projection, then\nreduce-scatter over TP",
    ),
    ("all-to-all over CP", "all-to-all over CP"),
]
STRIDE = TOKENS + 7.5


def held_by(t, c):
    """Return a rank's tokens and heads in each panel."""
    chunks, heads = Partition.balanced(TOKENS, CP), Partition.balanced(HEADS, TP)
    return [
        (chunks.subdivided(TP).span(c * TP + t), (0, HEADS)),
        (chunks.span(c), heads.span(t)),
        ((0, TOKENS), heads.subdivided(CP).span(t * CP + c)),
    ]


def main(path):
    figure, axes = plt.subplots(figsize=(12.5, 3.6))
    centred = {"ha": "center", "va": "center"}
    for rank in range(TP * CP):
        c, t = divmod(rank, TP)
        for panel, ((start, stop), (first, last)) in enumerate(held_by(t, c)):
            x, width, height = panel * STRIDE + start, stop - start, last - first
            axes.add_patch(Rectangle((x, first), width, height, fc=COLOURS[rank], ec="black"))
            label = f"rank {rank}\ncp {c}\ntp {t}" if panel == 0 else f"rank {rank}"
            axes.text(x + width / 2, first + height / 2, label, size=9.5, **centred)
    for panel, (title, shape) in enumerate(PANELS):
        left = panel * STRIDE
        axes.text(left + TOKENS / 2, -0.95, title, size=12, weight="bold", **centred)
        axes.text(left + TOKENS / 2, -0.45, shape, size=11, family="monospace", **centred)
        for token in range(TOKENS):
            axes.text(left + token + 0.5, HEADS + 0.25, token, **centred)
        axes.text(left + TOKENS / 2, HEADS + 0.65, "token", **centred)
        for head in range(HEADS if panel else 0):
            axes.text(left - 0.4, head + 0.5, head, **centred)
        axes.text(
            left - 1.1, HEADS / 2, "head" if panel else "all features", rotation=90, **centred
        )
    for gap, labels in enumerate(COLLECTIVES):
        ends = gap * STRIDE + TOKENS + 0.5, (gap + 1) * STRIDE - 1.7
        for label, y, style in zip(labels, (1.2, 3.3), ("<-", "->"), strict=True):
            axes.annotate("", (ends[0], y), (ends[1], y), arrowprops={"arrowstyle": style})
            axes.text(sum(ends) / 2 + 0.25, y - 0.2, label, size=9, ha="center", va="bottom")
    axes.set(xlim=(-1.6, 2 * STRIDE + TOKENS + 0.2), ylim=(HEADS + 0.9, -1.3))
    axes.axis("off")
    figure.tight_layout()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main(sys.argv[1])
