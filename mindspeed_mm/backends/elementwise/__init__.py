"""The elementwise operators of a transformer block.

They are fused on an NPU. Elsewhere they make as few passes over the tensor as they can.

Internal.
"""

from ._gates import add_gated as add_gated
from ._gates import fuses_swiglu as fuses_swiglu
from ._gates import joined_swiglu as joined_swiglu
from ._gates import stacked_swiglu as stacked_swiglu
from ._gates import swiglu as swiglu
from ._norms import layer_norm as layer_norm
from ._norms import rms_norm as rms_norm
from ._rotary import rotate as rotate
