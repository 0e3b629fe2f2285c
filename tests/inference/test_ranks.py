"""What tensor-parallel ranks tell each other in a step."""

import zlib
from unittest import mock

import pytest

from mindspeed_mm.parallel.mesh import agreement
from mindspeed_mm.testing import run_ranks
from tests.inference.helpers import PROMPTS, complete, engine_for, similar_model, tokens_of

DIFFERENT = "must add and cancel the same requests"


@pytest.mark.parametrize("drafts", [False, True])
def test_a_step_has_one_host_message_and_sums_up_only_new_tokens(model, drafts):
    run_ranks(_count_messages, model, similar_model(model) if drafts else None, tp=2)


def _count_messages(parallel, model, draft):
    engine = engine_for(model, draft)
    engine.add_request(prompts=PROMPTS[2] * 3, generation_config={"do_sample": True, "seed": 0})
    for step in range(3):
        with (
            mock.patch.object(
                agreement, "_all_gather_bytes", wraps=agreement._all_gather_bytes
            ) as sent,
            mock.patch.object(zlib, "crc32", wraps=zlib.crc32) as summed,
        ):
            assert engine.advance()
        assert sent.call_count == 1
        read = sum(memoryview(call.args[0]).nbytes for call in summed.call_args_list)
        assert read < 64 if step else read > 8 * 100


def test_ranks_with_different_requests_all_raise_and_can_go_on(model, expected):
    ranks = run_ranks(_differ, model, tp=2)
    assert ranks[0] == ranks[1] == [expected[0][:12]]


def _differ(parallel, model):
    rank, engine = parallel.tp_rank, engine_for(model, max_batch_size=2)

    def refused(run=engine.advance):
        with pytest.raises(ValueError, match=DIFFERENT):
            run()
        for request_id in range(3):
            engine.cancel(request_id)

    engine.add_request(0, "ab"[rank])
    refused()
    for config in ({"top_k": 3 + rank}, {"top_k": 0, "do_sample": rank == 0}):
        engine.add_request(0, "a", generation_config={"do_sample": True} | config)
        refused()
    for run in (engine.advance, engine.complete):
        if rank == 0:
            engine.add_request(0, "a")
        refused(run)
    # The odd one is too far back in the queue to run in this step.
    engine.add_request([0, 1, 2][: 2 + rank], ["a"] * (2 + rank))
    refused()
    # These two differ only in the tokens that they have generated.
    configs = [{"do_sample": True, "seed": seed, "temperature": 9.0} for seed in (1, 2)]
    engine.add_request([0, 1], ["a", "a"], generation_config=configs)
    engine.advance()
    engine.advance()
    engine.cancel(rank)
    refused()
    return tokens_of(complete(engine, PROMPTS[0]))
