"""Seeds keep their masks and noise: the hash written out in Python's integers, with its shifts."""

import itertools
import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from mindspeed_mm.models.common.dropout import Dropout
from mindspeed_mm.random import hashing as _hashing
from mindspeed_mm.random import rand_per_sample, randint_per_sample, randn_like

A, B, C, D = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xFF51AFD7ED558CCD


def signed(number, bits=64):
    return (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def words(counter):
    mixed = signed(counter * B)
    mixed = signed((mixed ^ mixed >> 32) * C)
    mixed ^= mixed >> 29
    return signed(mixed * D) >> 32, signed(mixed * A) >> 32


def bits_at(row, column):
    (factor, mask), (first, second) = words(row), words(column)
    return signed(((factor | 1) * (first | 1) ^ mask) * (second | 1), 32)


def seeded(function, *args):
    torch.manual_seed(5)
    return function(*args)


@pytest.fixture(params=["on the host", "on the device"])
def seed(request, monkeypatch):
    if request.param == "on the device":
        monkeypatch.setattr(_hashing, "_MOST_HOST_WORDS", 0)
    return int(seeded(torch.randint, 2**62, ()))


def test_masks_and_noise(seed):
    x = torch.ones(7, 3, 11)
    places = itertools.product(*map(range, x.shape))
    bits = torch.tensor([bits_at((b + seed) * A + s, d + ~seed) for s, b, d in places]).view_as(x)
    assert torch.equal(seeded(Dropout(0.25), x) != 0, bits >= -(2**30))
    uniform = ((bits >> 8) + 0.5) * 2.0**-23
    assert torch.equal(seeded(randn_like, x), uniform.erfinv() * math.sqrt(2))


def test_numbers_per_sample(seed):
    bits = [bits_at(sample + seed, ~seed) + 2**31 for sample in range(50)]
    assert seeded(rand_per_sample, 50).tolist() == [(n >> 8) / 2**24 for n in bits]
    assert seeded(randint_per_sample, 1000, 50).tolist() == [n * 1000 >> 32 for n in bits]


def test_tensors_without_values():
    assert Dropout()(torch.empty(5, 2, 4, device="meta")).is_meta
    with FakeTensorMode():
        assert randn_like(torch.empty(5, 2, 4, device="cuda")).is_cuda
