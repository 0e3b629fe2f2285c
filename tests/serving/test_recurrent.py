"""A tiny Qwen3.5 behind the protocol, against transformers' `generate`."""

from concurrent.futures import ThreadPoolExecutor

from tests.inference import qwen3_5
from tests.inference.helpers import PROMPTS, byte_tokenizer, engine_for, reference_tokens
from tests.serving.helpers import ask, events, local_server, metric


def test_it_streams_more_answers_than_it_has_states_and_refuses_drafts():
    model = qwen3_5.text_model()
    tokens = reference_tokens(model)
    with local_server(engine_for(model, max_batch_size=2, max_batch_tokens=7)) as server:

        def answer(prompt):
            pieces = events(server, {"text_input": prompt, "max_tokens": 12})
            return "".join(piece["text_output"] for piece in pieces)

        request = {"text_input": "a", "num_draft_tokens": 2}
        status, reply = ask(server, "/v2/models/m/generate", request)
        assert status == 400 and "has a recurrent state" in reply["error"]
        with ThreadPoolExecutor(len(PROMPTS)) as clients:
            answers = list(clients.map(answer, PROMPTS))
        assert answers == byte_tokenizer().batch_decode(tokens, skip_special_tokens=True)
        assert metric(server, "mindspeed_mm_cache_blocks_used") == 0
