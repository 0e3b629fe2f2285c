"""Calls of each operator that has a rule, by the shape of their input.

A line lists the dims that may be sharded without a gather, and then the call. It may use:

    x           the sharded input
    y           a tensor of that shape, sharded along the same dim, but perhaps over other ranks
    p           a replicated tensor of that shape
    w(...)      a replicated weight
    ids(n, ...) replicated integers below n
    a, b, c, d  the sizes of the dims
"""

POINTWISE = """
0123 x * y + p - 2 / (y.exp() + 1)
0123 w(d) * x + w(b, 1, 1) - w(2, 1, 1, c, 1) * w()
0123 F.gelu(x), F.silu(x * 1, inplace=True), x.abs().sqrt(), 2**x, -x, x % 0.3, x.detach() // 0.3
0123 torch.where(x > p, y, 0.5), x.masked_fill(p > 0, 2), x.clamp(min=y), (x > 0) & ~(y > 0.5)
0123 torch.addcmul(p, x, y, value=2), x.lerp(y, w(c, 1)), torch.max(x, y)
0123 torch.add(input=x, other=y), torch.fill(x, 2)
0123 (x * 1).mul_(p).add_(y).sigmoid_(), x.clone().copy_(w(c, d)), x.clone().fill_(w())
0123 x.to(torch.complex128).real, x.long(), x.type_as(y), p.to(x), x.contiguous(), x.detach()
0123 torch.zeros_like(x), torch.full_like(x, 2), x.new_ones(x.shape), x.data
0123 torch.view_as_real(torch.view_as_complex(torch.stack([x, y], -1)) * torch.polar(p * p, p))
0123 torch.complex(x, y).conj().imag, torch.complex(x, y).sum().real
0123 x * x.numel() * len(x) * x.size(-2) * x.nbytes * x.dim()
0123 torch.rand_like(x) + torch.randn_like(x) * x, F.dropout(x, 0.5, False), F.dropout2d(x, 0)
-    torch.where(x > 0), p.clone().add_(x), torch.add(x.detach(), 1, out=y.detach().clone())
-    x + y.transpose(0, 1).contiguous().transpose(0, 1).cumsum(0).cumsum(1).cumsum(2).cumsum(3)
-    F.dropout2d(x, 0.5), x.clone().normal_(), x.clone().index_fill_(2, ids(c, 2), 1)
"""

VIEWS = """
0123 x.reshape(-1), x.flatten(1), x.flatten(0, 1), x.flatten(1, 2), x.ravel()
0123 x.flatten(0, 2).sin().view(a, b, c, d) + y, x.flatten().view_as(p), p.reshape_as(x)
0123 x.unflatten(3, (2, -1)), x.unflatten(1, (-1, 2))
0123 x.reshape(torch.tensor(a), torch.tensor(b) * c, -1), x.reshape([torch.tensor(a), -1])
0123 x.unsqueeze(0), x.unsqueeze(2).squeeze(2), x.unsqueeze(-1)
0123 x.transpose(1, 2), x.permute(3, 0, 2, 1), x.movedim(0, -1), x.mT, x.flatten(1).T
0123 x.permute(2, 0, 3, 1).reshape(c * a, -1)
0123 x[:, None].expand(2, -1, 3, -1, c, d), w(d).expand_as(x), x.broadcast_to(2, a, b, c, d)
0123 x.repeat(2, 1, 3, 1, 2), x.repeat((1, 2, 1, 1)), x.repeat(1, torch.tensor(2), 1, 1)
0123 x.repeat_interleave(2, 2), x.repeat_interleave(3, dim=0)
013  x.repeat_interleave(ids(3, c), 2)
-    x.reshape(d, c, b, a), x.reshape(c, -1), x.squeeze(), x[:1].squeeze(0), x.view(torch.int64)
-    x[:, :, :1].expand(-1, -1, 4, -1), x.repeat_interleave(2), x.diagonal(0, 1, 2)
"""

INDEXING = """
0123 x[1:], x[:, :-1, None, 1:3], x[..., -2:], x[:, :, 3:3], x[:, :, : torch.tensor(2)]
0123 x[0], x[:, -1], x[None, ..., 0, :], x[-1, 0, :, -1], x.select(2, -1)
013  x[:, :, ::2], x.index_select(2, ids(c, 4)), x.unbind(2)
0123 x.narrow(2, -1, 1), x.narrow(1, 0, 1), x.narrow(3, torch.tensor(0), torch.tensor(1))
0123 x.split(3, 2), x.chunk(2, dim=-1), x.split([1, 0, b - 1], dim=1), x.tensor_split(3)
0123 x.tensor_split([1, 4], 2), x.split_with_sizes([c - 1, 1], 2), torch.split(x, 2)
012  x.gather(3, ids(d, a, b, c, 2)), p.gather(3, x.argsort(3))
0123 F.embedding((x > 0).long() + (y > 0.5), w(3, 2), padding_idx=1)
0123 assigned(x, index[:, 1:, :-1], y[:, 1:, 1:]), assigned(x, index[..., :1], w(c, 1))
0123 assigned(x, y > 0.5, 2.0), assigned(x, p[..., 0] > 0, 1), assigned(x, index[:], 3)
013  assigned(x, index[:, :, 0], y[:, :, -1])
0123 torch.cat([x, y, p], 2), torch.cat([p[:, :1], x], dim=1), torch.cat([torch.empty(0), x], -1)
0123 torch.stack([x, p, y]), torch.stack([p, x], 2), torch.concatenate([x, y], axis=0)
0123 torch.cat([x, p], 2).split([c, c], 2), torch.cat([x.flatten(), p.flatten()])
-    x[x > 0], x[:, [0, 0]], x[ids(a, 2), :, ids(c, 2)], p[y > 0.5], x[True]
-    assigned(x, x > 0, y[x > 0]), assigned(p, index[:], x), x.gather(3, ids(d, 1, 1, 1, 1))
"""

MATMULS = """
012  F.linear(x, w(5, d), w(5)), F.linear(x, w(d))
0123 x @ w(d, 5), w(5, c) @ x, x @ w(a, 1, d, 2), torch.matmul(x, w(2, 1, b, d, 3))
013  x @ y.mT
0123 torch.bmm(x.flatten(0, 1), w(a * b, d, 2)), torch.mm(x.flatten(0, 2), w(d, 2))
012  torch.addmm(w(2), x.flatten(0, 2), w(d, 2), beta=2, alpha=3)
012  torch.baddbmm(w(a * b, c, 2), x.flatten(0, 1), w(a * b, d, 2))
0123 torch.einsum("abcd,de->ecba", x, w(d, 2)), torch.einsum("...cd,...cd->...d", [x, y])
0123 torch.einsum("abcd->", x), torch.einsum("bd,a...d,c->a...", w(1, d), x, w(2))
-    F.linear(x.flatten(0, 2), w(2, d), w(a * b * c, 2))
-    torch.einsum("abcd,de", x, w(d, 2)), x @ w(d), F.linear(p, x[0, 0])
-    (x @ y.mT).softmax(-1) @ y
"""

REDUCTIONS = """
0123 x.sum(), x.mean(), x.sum(2), x.mean((0, 2), keepdim=True), x.sum(axis=-1, keepdims=True)
0123 (x > 0).sum(2), (x > 2).any(), (x > -2).all(), (x > 0).any(2, True), (x > 0).all(dim=(0, 1))
013  x.softmax(2), F.log_softmax(x, dim=2), x.logsumexp(2), x.cumsum(2), x.cumprod(2), x.prod(2)
023  x.max(1), x.min(dim=1, keepdim=True), x.argmax(1), x.amax(1), F.normalize(x)
03   x.var((1, 2)), x.std((1, 2), correction=0), torch.var_mean(x, dim=(1, 2), keepdim=True)
012  x.norm(2, -1), torch.norm(x, dim=3), torch.linalg.vector_norm(x, 1, 3, True), F.glu(x)
012  x.topk(2), torch.topk(x, k=1, dim=3, largest=False), x.sort(), x.argsort(descending=True)
02   x.flip(1, 3), x.flip([1]), torch.flip(x, dims=(3,)), x.roll(1, 1), x.roll((1, 2), dims=(1, 3))
01   x.tril(), x.triu(1)
-    x.max(), x.var(False), x.norm(), x.roll(2), x.argmax(), x.median(2), x.sum(())
012  F.layer_norm(x, [d], w(d), w(d)), F.rms_norm(x, [d], w(d))
01   F.layer_norm(x, (c, d))
023  F.batch_norm(x, w(b).detach(), w(b).detach().exp(), w(b), w(b))
-    F.batch_norm(x, None, None, w(b), w(b), training=True), F.instance_norm(x)
-    F.group_norm(x[:, :, :0, :0], 2), x[:0, :0, :0, :0].sum()
023  F.group_norm(x, 2, w(b), w(b)), F.group_norm(x + 50, 1), F.group_norm(x, b, w(b), eps=0.1)
023  F.cross_entropy(x, ids(b, a, c, d)), F.cross_entropy(x, ids(b, a, c, d), reduction="none")
023  F.cross_entropy(x, ids(b, a, c, d), w(b).detach().exp(), ignore_index=1, label_smoothing=0.1)
023  F.nll_loss(x, y.argmax(1), reduction="sum"), F.nll_loss(x.flatten(2), ids(b, a, c * d))
012  F.cross_entropy(x.flatten(0, 2), ids(d + 1, a * b * c) - 1, ignore_index=-1)
-    F.cross_entropy(x, p.softmax(1)), F.mse_loss(x, p), F.cross_entropy(x.flatten(), ids(1))
"""

CONVOLUTIONS = """
023  F.conv2d(x, w(2, b, 3, 3), w(2), padding=1), F.conv2d(x, w(2, b, 1, 1), w(2))
023  F.conv2d(x, w(2, b, 3, 2), w(2), stride=(2, 3), padding=(1, 2))
023  F.conv2d(x, w(2, b, 1, 1), w(2), stride=2), F.conv2d(x, w(2, b, 1, 2), w(2), padding=4)
023  F.conv2d(x, w(6, b // 2, 3, 3), None, 1, (4, 5), (4, 5), 2)
023  F.conv2d(x, w(2, b, 3, 5), padding="same", dilation=2)
023  F.conv2d(x, w(2, b, c, d), padding="valid")
023  F.conv1d(x.flatten(2), w(b, 1, 4), w(b), padding=3, groups=b)
023  F.conv3d(x[:, :, None].repeat(1, 1, 2, 1, 1), w(2, b, 2, 3, 3), stride=(1, 2, 1), padding=1)
-    F.conv2d(x, w(2, b, 2, 4), padding="same"), F.conv2d(x[0], w(2, b, 1, 1)), F.conv2d(p, x)
023  F.conv_transpose2d(x, w(b, 2, 4, 3), w(2), stride=2, padding=1, output_padding=(0, 1))
023  F.conv_transpose2d(x, w(b, 2, 1, 2), w(2), stride=(3, 4), output_padding=2)
023  F.conv_transpose2d(x, w(b, 1, 3, 4), w(2), (1, 2), (3, 2), 0, 2, (4, 3))
023  F.conv_transpose1d(x.flatten(2), w(b, 2, 5), w(2), stride=3, padding=4)
023  F.conv_transpose3d(x[:, :, None], w(b, 2, 2, 2, 3), stride=2)
0123 F.avg_pool2d(x, 2), F.max_pool2d(x, 2)
0123 F.avg_pool2d(x, 3, 2, 1), F.max_pool2d(x - 9, 3, 1, 1)
0123 F.avg_pool2d(x, 2, 1, 1, False, True, 3)
0123 F.avg_pool1d(x.flatten(2), 5, 3, 2), F.max_pool1d(x.flatten(2), 4, stride=3, padding=2)
0123 F.avg_pool3d(x[:, :, None], (1, 2, 3)), F.max_pool3d(x[:, :, None], (1, 3, 2), (1, 1, 2))
0123 F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool1d(x.flatten(2), 1)
013  F.adaptive_avg_pool2d(x, (None, 1))
-    F.avg_pool2d(x, 2, ceil_mode=True), F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
-    F.max_pool2d(x, 2, dilation=2), F.max_pool2d(x, 2, return_indices=True)
"""

RESAMPLING = """
0123 F.pad(x, (1, 2, 3, 0)), F.pad(x, (0, 0, 0, 1, 2, 0, 1, 1), value=3), F.pad(x, (0, 0))
0123 F.pad(x, (-3, 2, 1, -4)), F.pad(x, (torch.tensor(1), 0))
0123 F.pad(x, (2, 4, 3, 0), "replicate")
0123 F.pad(x, (1, d - 1, c - 1, 0), "reflect"), F.pad(x, (d - 1, 0, 0, 0), "reflect")
0123 F.pad(x, (d, 1, 0, c), "circular")
-    F.pad(x, (-1, 2, 1, -1), "replicate"), F.pad(x, (-d, 1))
0123 F.interpolate(x, scale_factor=2)
0123 F.interpolate(x, scale_factor=(3.0, 1.0), mode="nearest-exact")
0123 F.interpolate(x, size=(2 * c, 3 * d)), F.interpolate(x, (4 * c, d), mode="bilinear")
0123 F.interpolate(x, scale_factor=(2, 4), mode="bicubic"), F.interpolate(x, None, 3, "bilinear")
0123 F.interpolate(x.flatten(2), scale_factor=2, mode="linear", recompute_scale_factor=True)
0123 F.interpolate(x[:, :, None], scale_factor=2, mode="trilinear")
013  F.interpolate(x, size=(3, 2 * d), mode="bilinear"), F.interpolate(x, scale_factor=(1.5, 2))
012  F.interpolate(x, size=(c, 9), mode="bicubic", align_corners=True)
01   F.interpolate(x, (3, 4), mode="area"), F.interpolate(x, 4, mode="bilinear", antialias=True)
-    F.interpolate(x, scale_factor=(1, 41)), F.interpolate(x, size=(47 * c, d))
023  F.pixel_shuffle(x, 2)
023  F.pixel_unshuffle(x.repeat(1, 1, 2, 1), 2)
"""

ATTENTION = """
012  attend(x, y, x * p)
012  attend(x, y, p, is_causal=True, scale=0.3)
012  attend(x, w(a, b, 5, d), w(a, b, 5, d))
012  attend(x, w(1, b, 2, d), w(1, b, 2, d), is_causal=True)
012  attend(w(a, b, 4, d), x, y), attend(w(a, b, 9, d), x, y, is_causal=True)
012  attend(x[:, :, 2:], y, x, is_causal=True)
012  attend(x, y, x, visible(c, c)), attend(x, y, x, visible(a, 1, 1, c))
012  attend(x, y, x, visible(a, b, c, c)), attend(x, y, x, visible(1, c).expand(a, b, c, c))
012  attend(x, y, x, w(b, c, c).detach()), attend(x, p, p, w(a, 1, c, 1).detach())
012  attend(x, y, x, w(1, b, c, c)), attend(x, p, p, w(c, c))
02   attend(x, y[:, :2], x[:, -2:], enable_gqa=True), attend(x, y[:, :1], p[:, :1], is_causal=True)
02   attend(x.repeat(1, 3, 1, 1), y, x, visible(3 * b, c, c), enable_gqa=True)
02   attend(x[:, :1], y[:, :1], x[:, -1:]), attend(x[:, :2], y[:, :2], x[:, :2], is_causal=True)
012  attend(x, y, x[..., :2]), attend(x, y, torch.cat([x, y], 3))
012  attend(x.flatten(0, 1), y.flatten(0, 1), x.flatten(0, 1), visible(a * b, c, c))
012  attend(*[torch.cat([w(a, b, 4, d), z], 2) for z in (x, y, x)], visible(a, 1, 1, c + 4))
-    attend(x, y, x, x @ y.mT > -1e3), attend(x[:1], y, x), attend(x[None], y[None], x[None])
"""

CASES = {
    name.lower(): [tuple(line.split(maxsplit=1)) for line in lines.strip().splitlines()]
    for name, lines in dict(vars()).items()
    if name.isupper()
}
