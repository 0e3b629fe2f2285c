"""Write a model's adapters as the files that PEFT or diffusers loads."""

from __future__ import annotations

import math
import os
import re
import statistics
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mindspeed_mm.checkpoint.atomic_writes import replacing, write_durably
from mindspeed_mm.checkpoint.file_keys import module_keys
from mindspeed_mm.checkpoint.messages import listed
from mindspeed_mm.checkpoint.model_state import ModelState
from mindspeed_mm.checkpoint.ranks import require_one_stage
from mindspeed_mm.checkpoint.weights import rows_of_parts
from mindspeed_mm.parallel.context import context_of
from mindspeed_mm.parallel.mesh.agreement import gather_results

from ._adding import is_saved_with_adapter
from ._formats import DOWN, INNER, UP, AdapterFile, files_of
from ._layers import Layer, Stack, layers_of, unwrapped
from ._stacks import flattened
from .adapters import Adapter, adapters_of, full_term
from .merging import applied_twice

_SAVED_IN_FULL = (".weight", ".bias", ".experts.gate_up_proj", ".experts.down_proj")


def save_adapter(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write a model's adapters, with any other weights that train.

    All ranks must call it, and the first one writes. A model that comes from diffusers gets the
    file that a pipeline's `load_lora_weights` reads. Any other gets the folder that
    `PeftModel.from_pretrained` reads.

    Args:
        model: a model with adapters, in any layout without pipeline stages.
        folder: where to write. It is created if it is missing.
    """
    parallel, root = context_of(model), unwrapped(model)
    require_one_stage(parallel)
    group, library = parallel.groups.stage_host, getattr(root, "library", "transformers")
    state = ModelState(model)
    layers = [layer for layer in layers_of(model) if layer.adapters]
    trained = _trained_weights(root, state)
    target = Path(folder).expanduser()
    gather_results(group, lambda: _check(state, layers, trained, library))
    if library != "diffusers" and target.resolve() in vars(root).get("_merged_into", ()):
        raise applied_twice(target)

    tensors, adapters = {}, {}
    for layer in layers:
        for adapter in layer.adapters:
            for name, (down, up) in _factors(layer, adapter).items():
                if group.rank == 0:  # those of all experts need not fit on the device together
                    tensors[name + DOWN], tensors[name + UP] = down.cpu(), up.cpu()
                adapters[layer.parameters[0] if layer.parameters else name] = adapter
    parameters = [layer.parameters[0] for layer in layers if layer.parameters]
    if parameters and (rate := layers[0].adapters[0].dropout.p):
        warnings.warn(
            f"PEFT refuses dropout with an adapter on experts or a router, so the file has "
            f"lora_dropout=0, and not {rate}. To train on with dropout, resume from a checkpoint.",
            stacklevel=2,
        )
    for key, names in trained.items():
        full, held = state.tensors[key].gather(), state.tensors[key]
        for name, rows in zip(names, rows_of_parts(key, held, len(names)), strict=True):
            tensors[name] = rows.of(full, 0) if full.dim() else full

    def write() -> None:
        if group.rank > 0:
            return
        settings = _settings(adapters, parameters, sorted(_modules_of(trained)))
        if library != "diffusers":
            settings |= _base_model(root)
        copies = {name: x.cpu().clone().contiguous() for name, x in tensors.items()}
        target.mkdir(parents=True, exist_ok=True)
        for name, content in files_of(AdapterFile(str(target), copies, settings), library).items():
            with replacing(target / name) as file:
                write_durably(file, [content])

    gather_results(group, write)


def _factors(layer: Layer, adapter: Adapter) -> dict[str, tuple[Tensor, Tensor]]:
    """Return an adapter's full factors, by the name of their module in the file. A collective."""
    term = full_term(adapter)
    if isinstance(layer, Stack):
        is_inner = adapter is not adapters_of(layer.module)[-1]
        return {layer.owners[0] + (INNER if is_inner else ""): flattened(term.down, term.up)}
    return {
        part.name: (term.down, rows.of(term.up, 0))
        for part in layer.parts
        if (rows := part.rows.within(adapter.rows)).size
    }


def _trained_weights(root: nn.Module, state: ModelState) -> dict[str, tuple[str, ...]]:
    """Return the tensors of each module that has changed, with their names in the original."""
    owners = {key: root.get_submodule(key.rpartition(".")[0]) for key in state.tensors}
    changed = {
        state.tensors[key]
        for key, owner in owners.items()
        if state.tensors[key].tensor.requires_grad or is_saved_with_adapter(owner)
    }
    modules = {owners[key] for key, held in state.tensors.items() if held in changed}
    return {
        key: module_keys(root, key)
        for key, owner in owners.items()
        if owner in modules and not isinstance(owner, Adapter)
    }


def _modules_of(trained: Mapping[str, tuple[str, ...]]) -> set[str]:
    return {name.rpartition(".")[0] for names in trained.values() for name in names}


def _check(
    state: ModelState, layers: list[Layer], trained: Mapping[str, tuple[str, ...]], library: str
) -> None:
    state.require_values()
    if not layers:
        raise ValueError("The model has no adapter. Call add_lora or load_adapter first.")
    merge = "Use save_pretrained, which merges the adapters into the weights."
    if lacking := [layer.name for layer in layers if not layer.parts]:
        raise ValueError(
            f"The original model has no linear layer for the adapter of {listed(lacking)}. "
            f"Leave that out of the targets. {merge}"
        )
    adapted = {layer.plain for layer in layers}
    if unfit := [
        key
        for key, names in trained.items()
        if library == "diffusers"
        or key.rpartition(".")[0] in adapted
        or (
            isinstance(state.tensors[key].tensor, nn.Parameter)
            and not all(name.endswith(_SAVED_IN_FULL) for name in names)
        )
    ]:
        raise ValueError(
            f"{listed(unfit)} train as well, and an adapter's file for {library} has no place for "
            f"them. Freeze them. {merge}"
        )
    if len(rates := {a.dropout.p for layer in layers for a in layer.adapters}) > 1:
        raise ValueError(
            f"The adapters have the dropout rates {sorted(rates)}, and the file holds one. "
            "Set each adapter's dropout.p to the same."
        )


def _settings(
    adapters: Mapping[str, Adapter], parameters: list[str], modules_to_save: list[str]
) -> dict[str, Any]:
    """Any scale, also that of rsLoRA, is written as the alpha that gives it."""
    ranks = {name: adapter.rank for name, adapter in adapters.items()}
    alphas = {name: _plain(each.scale * each.rank) for name, each in adapters.items()}
    rank, alpha = statistics.mode(ranks.values()), statistics.mode(alphas.values())
    settings = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": next(iter(adapters.values())).dropout.p,
        "rank_pattern": {f"^{re.escape(k)}": v for k, v in ranks.items() if v != rank},
        "alpha_pattern": {f"^{re.escape(k)}": v for k, v in alphas.items() if v != alpha},
        "target_modules": [name for name in adapters if name not in parameters],
        "modules_to_save": modules_to_save or None,
    }
    if parameters:  # only then, since older versions of PEFT do not know the key
        settings |= {"target_parameters": parameters, "lora_dropout": 0.0}
    return settings


def _base_model(root: nn.Module) -> dict[str, Any]:
    """Return what `AutoPeftModel` needs to load the model that `from_pretrained` has loaded."""
    if (origin := vars(root).get("_origin")) is None:
        return {}
    name, architecture = origin
    if architecture.endswith("ForCausalLM"):
        return {"base_model_name_or_path": name, "task_type": "CAUSAL_LM"}
    mapping = {"base_model_class": architecture, "parent_library": "transformers"}
    return {"base_model_name_or_path": name, "auto_mapping": mapping}


def _plain(number: float) -> float:
    return round(number) if math.isclose(number, round(number), rel_tol=1e-12) else number
