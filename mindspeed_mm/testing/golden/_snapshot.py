"""Turn a module's runs on one device into what a recording holds."""

import enum
import zlib
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from mindspeed_mm.backends.torch_internals import pytree
from mindspeed_mm.testing.comparing.dtypes import dtype_name, tolerance_for
from mindspeed_mm.testing.comparing.first_difference import HIDDEN_BY_HOOKS
from mindspeed_mm.testing.comparing.locations import Location
from mindspeed_mm.testing.comparing.module_call import input_name
from mindspeed_mm.testing.comparing.tensors import precise, typical_size
from mindspeed_mm.testing.comparing.trace import Trace, Tracer

from ._error_limits import MIN_MEASURED, ErrorLimits
from ._files import origin_of
from ._fingerprints import Fingerprint, differing
from ._module_recording import TABLES, ModuleRecording, Snapshot
from ._runs import Case, Float64, Run

_MAX_INPUT_BYTES = 64_000


def with_recorded_inputs(case: Case, recorded: Mapping[str, Tensor]) -> Case:
    """Take each input from the recording, if it is the same but for rounding.

    `torch.randn` rounds otherwise on another processor, and a small fault would hide behind that.
    """

    def choose(name: str, x: Tensor) -> Tensor:
        old = recorded.get(name)
        if old is None or (old.shape, old.dtype) != (x.shape, x.dtype):
            return x
        rounding = tolerance_for([torch.float32]) * typical_size(old)
        return old if old.allclose(x.cpu(), torch.finfo(x.dtype).eps, rounding) else x

    inputs = {key: case.map(choose, value, input_name(key)) for key, value in case.inputs.items()}
    return replace(case, inputs=inputs)


def take_snapshot(
    case: Case, float64: Float64, traced: Run, own: Run, dtype: str, device: str, test: str
) -> Snapshot:
    """The outputs and gradients are those of a run without hooks, as in production.

    Args:
        traced: a run of `float64` with hooks on all modules.
        own: a traced run in `dtype` on one `device`.
    """
    plain, notes = float64.run(), []
    results, precision = _fingerprints(plain.tensors), traced.trace.dtypes[""].computed
    errors = _rounding_errors(own.trace, traced.trace) if own.draws_like(traced) else {}
    sources = _fingerprints(_inputs(case) | plain.buffers)
    if float64.tables:
        sources[TABLES] = Fingerprint.of(torch.cat([precise(x).flatten() for x in float64.tables]))
    if differing(
        results, _fingerprints(traced.tensors), tolerance_for([getattr(torch, precision)])
    ):
        traced, notes = float64.run(Tracer(leaves=False)), [HIDDEN_BY_HOOKS]
    if plain.generator is not None:
        notes.append(
            "The module draws random numbers, which other versions of torch and other processors "
            "may draw otherwise. Return module.eval() from build to rule that out."
        )
    inner = _fingerprints(
        {location: x for location, x in traced.trace.values.items() if location.module}
    )
    recording = ModuleRecording(
        sources | results | inner,
        plain.parameters,
        _settings(case),
        precision,
        {},
        {},
        origin_of(test, "cpu"),
        _inputs_to_keep(case),
    )
    trace, own_trace = traced.trace.outline(), own.trace.outline()
    return Snapshot(recording, trace, notes, dtype, device, own_trace, errors)


def dtype_label(case: Case, weights: Mapping[str, object], params_dtype: torch.dtype) -> str:
    """Name the dtypes that a test runs in, so that tests in several can share a recording."""
    if case.dtype is not None:
        return dtype_name(case.dtype)
    tensors = [x for x in (*weights.values(), *_inputs(case).values()) if isinstance(x, Tensor)]
    dtypes = {x.dtype for x in tensors if x.is_floating_point()}
    dtypes |= {params_dtype} - {torch.float32}
    return " with ".join(sorted(map(dtype_name, dtypes))) or "integers"


def _rounding_errors(own: Trace, exact: Trace) -> dict[str, float]:
    """Return each module's largest relative error in an output, in the order of returning."""
    limits = ErrorLimits(own.values, exact.values, None)
    errors: dict[str, float] = {}
    for location, x in own.values.items():
        is_measured = x.is_floating_point() and x.numel() >= MIN_MEASURED
        if location.kind == "output" and is_measured and location in exact.values:
            error, size = limits.own_error(location).norm, limits.size(location).norm
            if size > 0 and error < torch.inf:
                errors[location.module] = max(errors.get(location.module, 0.0), error / size)
    return {module: float(f"{error:.0e}") for module, error in errors.items()}


def _fingerprints(tensors: Mapping[Location, Tensor]) -> dict[Location, Fingerprint]:
    return {location: Fingerprint.of(x) for location, x in tensors.items()}


def _inputs(case: Case) -> dict[Location, Tensor]:
    return {
        Location("input", "", name): x
        for key, value in case.inputs.items()
        for name, x in case.tensors(value, input_name(key)).items()
    }


def _inputs_to_keep(case: Case) -> dict[str, Tensor]:
    inputs = {location.part: x for location, x in _inputs(case).items() if x.is_floating_point()}
    if sum(x.nbytes for x in inputs.values()) > _MAX_INPUT_BYTES:
        return {}
    layout = torch.contiguous_format
    return {name: x.detach().cpu().clone(memory_format=layout) for name, x in inputs.items()}


def _settings(case: Case) -> dict[str, str]:
    """Describe what else the test gives: all that must be equal, not just close."""
    settings = {"perturb": repr(float(case.perturb))}
    for key, value in case.inputs.items():
        for path, leaf in pytree.tree_flatten_with_path(value)[0]:
            if isinstance(leaf, bool | int | float | str | enum.Enum | None):
                text = f"{leaf:.12g}" if isinstance(leaf, float) else repr(leaf)
                settings[input_name(key) + pytree.keystr(path)] = text
    for location, x in _inputs(case).items():
        settings[location.part] = "a tensor"
        if not (x.is_floating_point() or x.is_complex()):
            checksum = zlib.crc32(x.to("cpu", torch.int64).contiguous().numpy().tobytes())
            settings[location.part] = f"a tensor with the checksum {checksum:08x}"
    return settings
