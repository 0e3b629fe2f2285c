"""Run a model in float64 throughout, whatever it casts to inside."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class OnlyFloat64(TorchFunctionMode):
    """Turns each request for float32 or bfloat16 into one for float64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (Tensor.float, Tensor.bfloat16):
            function = Tensor.double
        kwargs = {name: _widened(value) for name, value in (kwargs or {}).items()}
        return function(*map(_widened, args), **kwargs)


def _widened(value):
    return torch.float64 if value is torch.float32 or value is torch.bfloat16 else value
