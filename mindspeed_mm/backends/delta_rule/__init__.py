"""The gated delta rule, a recurrence that takes the place of attention.

Each value head has a state S of [ek, ev]. With queries and keys of unit length, a token does this:

    S = exp(log_decay) S
    S = S + beta outer(k, v - k S)
    out = q S / sqrt(ek)

Shapes: s tokens, b batch, h value heads, hk key heads, ek and ev their widths.

Internal.
"""

from ._convolution import causal_convolution as causal_convolution
from ._rule import gated_delta_rule as gated_delta_rule
