import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from mindspeed_mm import backends
from mindspeed_mm.backends import devices


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    monkeypatch.delenv("MINDSPEED_MM_DEVICE", raising=False)
    monkeypatch.delenv("LOCAL_RANK", raising=False)


@pytest.fixture
def machine(monkeypatch):
    """Pretend that the machine has the given numbers of devices."""

    def module(count):
        fake = SimpleNamespace(current=0, is_available=lambda: count > 0)
        fake.device_count, fake.current_device = (lambda: count), (lambda: fake.current)
        fake.set_device = lambda index: setattr(fake, "current", index)
        fake.default_generators = [torch.Generator() for _ in range(count)]
        return fake

    def install(npu=0, cuda=0):
        modules = {"npu": module(npu), "cuda": module(cuda), "cpu": torch.cpu}
        monkeypatch.setattr(torch, "get_device_module", modules.get)
        monkeypatch.setattr(devices, "_load_torch_npu", lambda: npu > 0)
        return modules

    return install


@pytest.mark.parametrize(
    ("counts", "kind", "library"),
    [({}, "cpu", "gloo"), ({"cuda": 2}, "cuda", "nccl"), ({"npu": 8, "cuda": 1}, "npu", "hccl")],
)
def test_detection(machine, monkeypatch, counts, kind, library):
    machine(**counts)
    assert backends.detect_device_type() == kind
    assert backends.collective_library(kind) == library
    assert backends.supports_float64(f"{kind}:0") == (kind != "npu")
    monkeypatch.setenv("MINDSPEED_MM_DEVICE", " CPU ")
    assert backends.select_device(None) == torch.device("cpu")
    monkeypatch.setenv("MINDSPEED_MM_DEVICE", "gpu")
    with pytest.raises(ValueError, match="MINDSPEED_MM_DEVICE='gpu'"):
        backends.detect_device_type()


def test_the_index_comes_from_the_local_rank(machine, monkeypatch):
    cuda = machine(cuda=4)["cuda"]
    monkeypatch.setenv("LOCAL_RANK", "6")
    assert (backends.select_device(None), cuda.current) == (torch.device("cuda", 2), 2)
    assert (backends.select_device("cuda:1"), cuda.current) == (torch.device("cuda", 1), 1)
    with pytest.raises(RuntimeError, match=r"'cuda:4'.*sees 4 cuda"):
        backends.select_device("cuda:4")
    with pytest.raises(RuntimeError, match=r"no npu device.*CANN"):
        backends.select_device("npu")


def test_the_current_devices_generator_is_seeded_saved_and_restored(machine):
    generator = machine(cuda=2)["cuda"].default_generators[1]
    backends.select_device("cuda:1")
    cpu_state = torch.get_rng_state()
    backends.seed_device(7)
    state, first = backends.device_rng_state(), torch.rand(3, generator=generator)
    backends.set_device_rng_state(state)
    assert generator.initial_seed() == 7
    assert torch.equal(torch.rand(3, generator=generator), first)
    backends.seed_device(8, "cpu")
    assert backends.device_rng_state("cpu") is None
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_this_machines_device():
    device = backends.select_device(None)
    backends.synchronize(device)
    assert backends.device_count(device.type) >= 1
    assert ("thread" if device.type == "cpu" else "GiB") in backends.describe_device(device)


def test_torch_npu_loads_on_first_use_and_a_broken_one_is_reported(tmp_path):
    (tmp_path / "torch_npu.py").write_text("print('loading'); raise ImportError('no libhccl.so')")
    script = (
        "import sys; import mindspeed_mm.backends as b; print('torch._dynamo' in sys.modules); "
        "print(b.device_count('npu'))"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = {**os.environ, "PYTHONPATH": path, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert result.stdout.split() == ["False", "loading", "0"]
    assert "no libhccl.so" in result.stderr
