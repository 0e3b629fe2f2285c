"""The grouped matmuls of torch_npu and of CUDA, on the CPU.

The NPU's rules come from op-plugin's page on `npu_grouped_matmul`, and from the checks of CANN's
`aclnnGroupedMatmul`. CUDA's come from torch's `GroupedMMUtils.h`, `GroupedBlas.cpp`, `GroupMM.cu`
and `GroupMMCommon.cuh`.
"""

from functools import partial
from itertools import accumulate, pairwise

import torch

from .common import HALF, register, require

DTYPES = (*HALF, torch.float32)


def install_npu(library, calls):
    register(library, "npu_grouped_matmul", npu_grouped_matmul, "CPU", calls)
    register(library, "npu_grouped_matmul", npu_shapes, "Meta")


def install_cuda(library, calls, capability):
    register(library, "_grouped_mm", partial(cuda_grouped_mm, capability[0]), "CPU", calls)


def products(a, b, ends):
    """Split the rows of `a` if `b` is a stack, and else the axis that is summed over."""
    spans = [slice(*bounds) for bounds in pairwise([0, *ends])]
    if b.dim() == 2:
        return torch.stack([a[:, span].double() @ b[span].double() for span in spans]).to(a.dtype)
    out = a.new_full((len(a), b.shape[2]), torch.nan)  # nobody writes the rows after the last end
    for span, matrix in zip(spans, b, strict=True):
        out[span] = a[span].double() @ matrix.double()
    return out


def cann_sees_a_transpose(x):
    """It asks for exactly the strides of a dense tensor whose last two axes are swapped."""
    rows, columns = x.shape[-2:]
    return x.stride() == (rows * columns, 1, rows)[-x.dim() :]


def npu_ends(call):
    groups = call.group_list
    require(groups is not None and groups.dtype == torch.int64, "group_list is an int64 tensor")
    require(groups.dim() == 1 and 1 <= len(groups) <= 1024, "there are 1 to 1024 groups")
    require(call.group_list_type in (0, 1), "group_list_type 2 is only for int8")
    require(call.group_list_type == 0 or len(groups) > 1, "a list of counts cannot have length 1")
    ends = list(accumulate(groups.tolist())) if call.group_list_type else groups.tolist()
    require(all(a <= b for a, b in pairwise([0, *ends])), "a group has a negative size")
    return ends


def npu_grouped_matmul(call):
    require(len(call.x) == len(call.weight) == 1, "only single tensors are modelled")
    require(call.bias is None and not call.act_type, "bias and activation are not modelled")
    require(call.split_item in (2, 3), "a single result needs split_item 2 or 3")
    (x,), (weight,), ends = call.x, call.weight, npu_ends(call)
    require(x.dtype in DTYPES and x.dtype == weight.dtype, "x and weight share a supported dtype")
    require(x.numel() and weight.numel(), "empty tensors are not documented")
    require(x.dim() == 2 and x.shape[1] == weight.shape[-2], "x is [M, K], and weight ends in K, N")
    for each in (x, weight):
        inner = each.shape[-2 if cann_sees_a_transpose(each) else -1]
        require(inner < 65_536, "an inner axis is below 65536")
    if call.group_type == 0:
        require(weight.dim() == 3 and len(weight) == len(ends), "weight has a matrix per group")
        require(not cann_sees_a_transpose(x), "x cannot be transposed when M is split")
        require(ends[-1] == x.shape[0], "the groups cover M")
    else:
        require(call.group_type == 2, "single tensors need group_type 0 or 2")
        require(cann_sees_a_transpose(x), "x must be transposed when K is split")
        require(weight.dim() == 2 and not cann_sees_a_transpose(weight), "weight is a plain [K, N]")
        require(ends[-1] == x.shape[1], "the groups cover K")
    return [products(x, weight, ends)]  # CANN's kernel clears the result of an empty part of K


def npu_shapes(call):
    (x,), (weight,) = call.x, call.weight
    stack = call.group_list.shape if call.group_type == 2 else ()
    return [x.new_empty(*stack, x.shape[0], weight.shape[-1])]


def check_cuda_layout(x):
    (rows, columns), (row_step, column_step) = x.shape[-2:], x.stride()[-2:]
    if row_step == 1 and column_step >= max(rows, 1):
        leading = column_step
    else:
        require(column_step == 1 and row_step >= max(columns, 1), "neither row- nor column-major")
        leading = row_step
    steps = x.storage_offset(), leading, *x.stride()[:-2]
    require(all(step * x.itemsize % 16 == 0 for step in steps), "not aligned to 16 bytes")


def cuda_grouped_mm(major, call):
    a, b, offs = call.x, call.mat2, call.offs
    require(a.dtype in DTYPES and a.dtype == b.dtype, "the matrices share a supported dtype")
    require(call.bias is None and call.out_dtype in (None, a.dtype), "no bias or other dtype")
    require(a.dim() == 2 and b.dim() in (2, 3), "only a left matrix with two axes is modelled")
    require(a.shape[1] == b.shape[-2], "the inner sizes differ")
    require(offs is not None and offs.dim() == 1 and offs.dtype == torch.int32, "offs is int32")
    require(b.dim() == 2 or len(b) == len(offs), "there is one offset for each matrix")
    check_cuda_layout(a)
    check_cuda_layout(b)
    ends = offs.tolist()
    sizes = [stop - start for start, stop in pairwise([0, *ends])]
    require(min(sizes, default=0) >= 0, "offsets cannot fall")
    require(sum(sizes) <= a.shape[b.dim() == 2], "the last offset is outside the matrix")
    # Otherwise torch copies the offsets to the host, and launches a matmul for each group.
    call.is_fused = a.dtype == torch.bfloat16 and major in (9, 10)
    if call.is_fused:
        require(0 < len(ends) < 1024 and offs.is_contiguous(), "there are 1 to 1023 dense offsets")
        a_by_rows, b_by_rows = a.stride(-1) == 1, b.stride(-1) == 1
        along_memory = not a_by_rows if b.dim() == 3 else a_by_rows or not b_by_rows
        if along_memory:
            require(all(size % 8 == 0 for size in sizes[:-1]), "a group starts off 16 bytes")
            require(b.dim() == 3 or min(sizes) > 0, "this layout cannot have an empty group")
    out = products(a, b, ends)
    if call.is_fused and major == 10 and b.dim() == 2:  # pytorch#172439
        out[torch.tensor(sizes) == 0] = torch.nan
    width = out.shape[-1]
    padded = out.new_empty(*out.shape[:-1], width + -width % (16 // out.itemsize))
    return torch.empty_strided(out.shape, padded.stride(), dtype=out.dtype).copy_(out)
