"""torch's `BlockMask` as a mask of our kernels.

Such a mask divides the scores into blocks. It lists the full blocks, in which every key is visible,
and the partial ones, in which its `mask_mod` decides. All other blocks are hidden.

Internal.
"""
