"""Plot the loss curves of train_digits.py in several layouts.

python examples/plot_layouts.py docs/images/layouts.png
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import train_digits
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

LAYOUTS = {
    "TP 2": "--tp 2",
    "CP 3, DDP": "--cp 3 --wrap ddp",
    "DP 2 x TP 2 x CP 2, FSDP2": "--dp 2 --tp 2 --cp 2 --wrap fsdp",
}


def losses_of(flags):
    with tempfile.TemporaryDirectory() as folder:
        common = ["--output", folder, "--steps", "20", "--dtype", "float64", "--device", "cpu"]
        train_digits.main([*common, *flags.split()])
        return np.array(json.loads(Path(folder, "losses.json").read_text()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    picture = parser.parse_args().picture

    figure = Figure(figsize=(9, 3), layout="constrained")
    curves, gaps = figure.subplots(1, 2, sharex=True)
    reference = losses_of("")
    steps = np.arange(1, len(reference) + 1)
    curves.plot(steps, reference, color="0.75", linewidth=4, label="one device")
    for (name, flags), marker in zip(LAYOUTS.items(), "o+x", strict=True):
        losses = losses_of(flags)
        curves.plot(steps, losses, marker, fillstyle="none", label=name)
        gaps.plot(steps, np.abs(losses - reference), marker, fillstyle="none")
    curves.set(xlabel="step", ylabel="loss")
    curves.legend(frameon=False, fontsize="small")
    gaps.set(xlabel="step", ylabel="difference from one device")
    gaps.xaxis.set_major_locator(MaxNLocator(integer=True))
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main()
