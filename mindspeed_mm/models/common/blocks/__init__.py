"""The small blocks that MindSpeed-MM's diffusion transformers are built from."""

from ._final import FinalLayer, T2IFinalLayer
from ._mlp import MLP
from ._modulation import ModulateDiT, modulate, t2i_modulate

__all__ = ["MLP", "FinalLayer", "ModulateDiT", "T2IFinalLayer", "modulate", "t2i_modulate"]
