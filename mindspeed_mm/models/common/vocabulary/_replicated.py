"""Warn when the ranks pass different ids to a layer that expects them replicated."""

from __future__ import annotations

import warnings

import torch

from mindspeed_mm.parallel.calls import inside_a_model, replicated_inputs
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.replicated import DifferentInputsError, Inputs, can_talk


def compare_inputs(layer: ParallelLayer, inputs: Inputs, along_tp: Inputs | None = None) -> None:
    """Compare a sample of the training calls between the ranks. Decoding sends no message."""
    parallel = layer.parallel
    if not (can_talk(parallel) and torch.is_grad_enabled()) or inside_a_model(parallel):
        return
    parallel.check_usable()
    try:
        replicated_inputs(layer).compare(parallel, inputs, along_tp=along_tp, only_when_due=True)
    except DifferentInputsError as error:
        # As with `split_sequence`, the ranks' slices of different tensors may be what is meant.
        if not vars(layer).get("_has_warned"):
            vars(layer)["_has_warned"] = True
            warnings.warn(str(error), stacklevel=3)
