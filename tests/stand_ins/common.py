"""What the stand-ins share: recording calls, and the arithmetic on [B, N, S, D] tensors."""

from types import SimpleNamespace

import torch

HALF = (torch.float16, torch.bfloat16)


class Call(SimpleNamespace):
    """One call: `op` is the operator's name, and every argument of its schema is an attribute."""


def require(condition, message):
    if not condition:
        raise RuntimeError(f"The operator refuses this call: {message}.")


def check_aligned(*tensors):
    for x in tensors:
        steps = [step for step, size in zip(x.stride()[:-1], x.shape, strict=False) if size > 1]
        require(x.numel() > 0, "an axis is empty")
        require(x.stride(-1) == 1 or x.shape[-1] == 1, "the last axis must be contiguous")
        aligned = all(n * x.element_size() % 16 == 0 for n in (*steps, x.storage_offset()))
        require(aligned, "rows must start on 16-byte boundaries")


def scale_of(call):
    return call.query.shape[-1] ** -0.5 if call.scale is None else call.scale


def open_library(stack, namespace, kind):
    library = torch.library.Library(namespace, kind)
    stack.callback(library._destroy)
    return library


def register(library, name, function, key, calls=None):
    """Implement an operator by a function of its `Call`, which is added to `calls`."""
    parameters = getattr(getattr(torch.ops, library.ns), name).default._schema.arguments

    def operator(*args, **kwargs):
        values = {parameter.name: parameter.default_value for parameter in parameters}
        values.update(zip(list(values), args, strict=False), **kwargs)
        call = Call(**{"x" if key == "self" else key: value for key, value in values.items()})
        call.op = name
        if calls is not None:
            calls.append(call)
        return function(call)

    library.impl(name, operator, key)


def band(sq, sk, before, after):
    """Return [Sq, Sk], True outside a window that is aligned bottom-right."""
    distance = torch.arange(sk) - torch.arange(sq)[:, None] - (sk - sq)
    return (distance < -before) | (distance > after)


def draw_seed(dropout):
    """The default CPU generator plays the device's."""
    return int(torch.randint(2**31, ())) if dropout else 0


class Block:
    """One dense attention problem in float64."""

    def __init__(self, q, k, v, scale, *, hidden=None, bias=None, dropout=0.0, seed=0):
        require(q.shape[1] % k.shape[1] == 0, "key heads must divide query heads")
        require(k.shape == v.shape, "key and value differ in shape")
        self.dtype, self.scale, self.groups = q.dtype, scale, q.shape[1] // k.shape[1]
        self.q = q.double()
        self.k, self.v = (x.double().repeat_interleave(self.groups, 1) for x in (k, v))
        self.scores = self.q @ self.k.mT * scale + (0 if bias is None else bias.double())
        if hidden is not None:
            self.scores = self.scores.masked_fill(hidden, -torch.inf)
        self.kept = 1.0
        if dropout:
            draws = torch.rand(self.scores.shape, generator=torch.Generator().manual_seed(seed))
            self.kept = (draws >= dropout) / (1 - dropout)

    def forward(self, sink=None):
        """Return the output, the rows' maxima and their sums. Rows without a key are NaN."""
        row_max = self.scores.amax(-1, keepdim=True)
        sink = row_max.new_tensor(-torch.inf) if sink is None else sink.double()[:, None, None]
        row_max = row_max.where(row_max == -torch.inf, row_max.maximum(sink))
        weights = (self.scores - row_max).exp()
        row_sum = weights.sum(-1, keepdim=True) + (sink - row_max).exp()
        out = (weights / row_sum * self.kept) @ self.v
        return out.to(self.dtype), row_max[..., 0].float(), row_sum[..., 0].float()

    def backward(self, grad, out, lse):
        """Use the given output and statistics, as the kernels do, and not our own."""
        grad = grad.double()
        weights = (self.scores - lse.double()[..., None]).exp()
        centred = grad @ self.v.mT * self.kept - (grad * out.double()).sum(-1, keepdim=True)
        dscores = weights * centred * self.scale
        dk, dv = dscores.mT @ self.q, (weights * self.kept).mT @ grad
        dk, dv = (x.unflatten(1, (-1, self.groups)).sum(2) for x in (dk, dv))
        return [x.to(self.dtype) for x in (dscores @ self.k, dk, dv)]


def sequences(x, bounds):
    """Cut a packed [T, N, ...] tensor into one [1, N, S, ...] for each sequence."""
    return [part.transpose(0, 1)[None] for part in x.tensor_split(list(bounds[1:-1]))]


def pack(parts):
    """Undo `sequences`."""
    return torch.cat([part[0].transpose(0, 1) for part in parts])


def paged_sequences(cache, block_table, lengths):
    """Read one [1, Nk, S, D] for each sequence from a [blocks, block_size, Nk, D] cache."""
    require(block_table.dtype == torch.int32, "block_table must be int32")
    require(len(block_table) == len(lengths), "block_table needs a row for each sequence")
    require(block_table.shape[1] * cache.shape[1] >= max(lengths), "block_table is too narrow")
    return [
        cache[row.long()].flatten(0, 1)[:length].transpose(0, 1)[None]
        for row, length in zip(block_table, lengths, strict=True)
    ]
