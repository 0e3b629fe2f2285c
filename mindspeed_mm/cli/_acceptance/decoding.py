"""Compare decoding from the paged cache with the formula for the full sequence."""

from collections.abc import Sequence
from typing import Any

import torch

from mindspeed_mm import backends
from mindspeed_mm.inference import InferenceConfig, InferenceEngine
from mindspeed_mm.testing.comparing.tensors import compare

from .check import Findings, complain_unless
from .comparison import LIMITS
from .job import Job
from .networks import LanguageModel

_NEW_TOKENS = 6


class _Numbers:
    """The tokenizer of a model that has no words."""

    eos_token_id = None

    def decode(self, tokens: Sequence[int], **_: Any) -> str:
        return "".join(f" {token}" for token in tokens)


def decoding(job: Job, dtype: torch.dtype) -> Findings:
    """Generation has no context parallelism, so those ranks become replicas."""
    parallel = job.context_without_cp(job.context().tp_size)
    network = LanguageModel.fitting(parallel)
    block = backends.preferred_block_size(parallel.device)
    # One fills its block while decoding, and one is prefilled in chunks while the others decode.
    lengths = 3, block - 2, block + 5, 2 * block + 1
    prompts = [network.ids(f"prompt {n} {parallel.dp_rank}", n).tolist() for n in lengths]
    config = InferenceConfig(num_blocks=16, max_batch_tokens=3 * block)
    engine = InferenceEngine(network.build(parallel, dtype).eval(), _Numbers(), config)
    settings = {"max_new_tokens": _NEW_TOKENS, "output_logits": True}
    engine.add_request(prompts_token_ids=prompts, generation_config=settings)
    steps = []
    while engine.has_unfinished():
        steps.append(engine.advance())

    found = []
    for result in (update.result for step in steps for update in step if update.result):
        assert result.logits is not None
        name = f"the logits after a prompt of {len(result.prompt_token_ids)} tokens"
        # The engine's own tokens, since rounding may decide a near tie otherwise.
        ids = torch.tensor(result.prompt_token_ids + result.token_ids[:-1])
        _, logits = network.in_plain_operators(network.weights(), ids[:, None])
        found.append(compare(name, result.logits, logits[-_NEW_TOKENS:, 0], LIMITS[dtype]))
        chosen = result.logits[range(len(result.token_ids)), result.token_ids]
        found.append(compare(f"the chosen of {name}", chosen, result.logits.amax(1), 0.0))
    batched = any(len(step) == len(prompts) for step in steps)
    return {
        "output": found,
        "route": complain_unless(batched, "No step decoded all requests together."),
    }
