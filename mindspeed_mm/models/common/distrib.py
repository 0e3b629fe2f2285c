"""The distribution of a VAE's latents."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["DiagonalGaussianDistribution"]

_SUMMED_DIMS = (1, 2, 3)


class DiagonalGaussianDistribution:
    """Independent normal variables, with the attributes `mean`, `logvar`, `std` and `var`.

    Args:
        parameters: `[b, 2 c, ...]`: the means, then the logarithms of the variances. Those are
            clamped to the range from -30 to 20.
        deterministic: whether the variance is zero. `kl` and `nll` then return one zero.
        dim: the dim that holds the two halves.
    """

    def __init__(self, parameters: Tensor, deterministic: bool = False, dim: int = 1) -> None:
        if parameters.shape[dim] % 2:
            raise ValueError(
                f"Dim {dim} of the shape {list(parameters.shape)} is odd. It must hold the means, "
                "then equally many log-variances."
            )
        self.parameters, self.deterministic = parameters, deterministic
        self.mean, logvar = parameters.chunk(2, dim)
        self.logvar = logvar.clamp(-30.0, 20.0)
        if deterministic:
            self.std = self.var = torch.zeros_like(self.mean)
        else:
            self.std, self.var = (self.logvar / 2).exp(), self.logvar.exp()

    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        """Return a differentiable draw, shaped like `mean`.

        Args:
            generator: the source of the noise, on any device. None is torch's default one.
        """
        mean = self.mean
        home = mean.device if generator is None else generator.device
        noise = torch.randn(mean.shape, generator=generator, device=home, dtype=mean.dtype)
        return mean + self.std * noise.to(mean.device)

    def mode(self) -> Tensor:
        """Return the most likely value, which is `mean`."""
        return self.mean

    def kl(self, other: DiagonalGaussianDistribution | None = None) -> Tensor:
        """Return the Kullback-Leibler divergence, summed over dims 1 to 3.

        That is `[b]` for images, but `[b, width]` for videos, as in MindSpeed-MM and diffusers.

        Args:
            other: the distribution to compare with. None is the standard normal one.
        """
        if self.deterministic:
            return self.mean.new_zeros(1)
        if other is None:
            terms = self.mean.square() + self.var - 1 - self.logvar
        else:
            spread = ((self.mean - other.mean).square() + self.var) / other.var
            terms = spread - 1 - self.logvar + other.logvar
        return terms.sum(_SUMMED_DIMS) / 2

    def nll(self, sample: Tensor, dims: Sequence[int] | None = _SUMMED_DIMS) -> Tensor:
        """Return the negative log-likelihood.

        Args:
            sample: the values, shaped like `mean`.
            dims: the dims to sum over. None means the default.
        """
        if self.deterministic:
            return self.mean.new_zeros(1)
        terms = (sample - self.mean).square() / self.var + self.logvar + math.log(math.tau)
        return terms.sum(_SUMMED_DIMS if dims is None else tuple(dims)) / 2
