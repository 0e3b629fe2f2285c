"""Generation with mixtures of experts, which may be sharded inside a replica."""

import pytest
from transformers import Qwen3MoeForCausalLM

from mindspeed_mm.inference import InferenceEngine
from mindspeed_mm.models import from_transformers
from mindspeed_mm.testing import run_ranks
from tests.inference import vision
from tests.inference.helpers import (
    PROMPTS,
    byte_tokenizer,
    complete,
    engine_for,
    reference_tokens,
    tiny_model,
    tokens_of,
)
from tests.inference.test_images import noise
from tests.models.oracle import run_in
from tests.serving.helpers import events, local_server
from tests.serving.test_images import QUESTION, as_text, offline_answer

EXPERTS = {"num_experts": 7, "num_experts_per_tok": 2, "moe_intermediate_size": 20}


@pytest.fixture(scope="module")
def model():
    return tiny_model(Qwen3MoeForCausalLM, **EXPERTS, num_hidden_layers=3, mlp_only_layers=[1])


def _generate(parallel, model):
    """Replicas get different numbers of prompts. The router's loss would tie them together."""
    model.config.output_router_logits = bool(parallel.dp_size > 1)
    return parallel.dp_rank, tokens_of(complete(engine_for(model), PROMPTS[parallel.dp_rank : 3]))


@pytest.mark.parametrize(
    "layout", [{}, pytest.param({"tp": 2, "dp": 2, "ep": 2}, marks=pytest.mark.slow)], ids=str
)
def test_greedy_generation_is_that_of_transformers(model, layout):
    expected = reference_tokens(model, PROMPTS[:3])
    for replica, tokens in run_in(layout, _generate, model):
        assert tokens == expected[replica:]


def _refuse(parallel, model):
    message = "expert_model_parallel_size=2 spreads the experts over several replicas"
    dense = tiny_model()
    for main, draft in ((model, None), (dense, model)):
        with pytest.raises(ValueError, match=message):
            engine_for(main, draft)
    with pytest.raises(ValueError, match="a server for each replica"):
        local_server(from_transformers(model))
    InferenceEngine(dense, byte_tokenizer())  # it has no experts to spread


def test_experts_that_span_replicas_are_refused_on_every_rank(model):
    run_ranks(_refuse, model, dp=2, ep=2)


def _serve(parallel, model, processor):
    with local_server(InferenceEngine(model, processor), chat=True) as server:
        request = QUESTION | {"image_input": as_text(noise(0))}
        pieces = events(server, request) if parallel.tp_rank == 0 else []
    return "".join(piece["text_output"] for piece in pieces)


@pytest.mark.slow
def test_a_server_with_sharded_experts_answers_as_transformers_does():
    model, processor = vision.qwen3(**EXPERTS)
    answer, _ = run_ranks(_serve, model, processor, tp=2, ep=2)
    assert answer == offline_answer(model, processor, noise(0))
