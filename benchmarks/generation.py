"""Time the engine beside transformers, and speculation beside plain decoding, in float32.

python benchmarks/generation.py [single batch lookup draft] [--rounds 3] [--json results.json]

The contestants of a case take turns. Each round starts from the prompt's ids with nothing cached,
and ends with the same number of greedy tokens. The target is 1.5x, except for the draft model.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from rich.console import Console
from rich.table import Table
from transformers.generation.streamers import BaseStreamer

from mindspeed_mm import backends
from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.layout import positive_int
from mindspeed_mm.inference import InferenceConfig, InferenceEngine
from mindspeed_mm.models import from_pretrained

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
PASSAGE = (
    "The lighthouse on the northern cape was built in 1874 from granite that came by barge. Its "
    "first keeper, a retired pilot, wrote down every ship that passed and every storm that closed "
    "the harbour. When the lamp was changed from oil to electricity, his notebooks went to the "
    "town library, where students still read them to learn how the winters have changed."
)


class Ours:
    def __init__(self, model, tokenizer, draft=None, **config):
        self.engine = InferenceEngine(model, tokenizer, InferenceConfig(**config), draft=draft)

    def __call__(self, prompts, count, first_token):
        self.engine.request_handler.blocks.forget_prefixes()
        settings = {"max_new_tokens": count, "eos_token_id": []}
        ids = self.engine.add_request(prompts_token_ids=prompts, generation_config=settings)
        tokens = {request_id: [] for request_id in ids}
        while self.engine.has_unfinished():
            for update in self.engine.advance():
                if not tokens[update.request_id]:
                    first_token()
                tokens[update.request_id] += update.token_ids
        return list(tokens.values())


class Generate(BaseStreamer):
    """transformers' `generate`, on one left-padded batch."""

    def __init__(self, model):
        self.model = model

    def __call__(self, prompts, count, first_token):
        self.first_token, self.calls = first_token, 0
        width = max(map(len, prompts))
        ids = torch.tensor([[-1] * (width - len(p)) + p for p in prompts], device=self.model.device)
        inputs = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
        output = self.model.generate(**inputs, max_new_tokens=count, streamer=self)
        return output[:, width:].tolist()

    def put(self, value):
        self.calls += 1
        if self.calls == 2:  # the first call brings the prompt
            self.first_token()

    def end(self):
        pass


class GenerateBatch:
    """transformers' continuous batching."""

    def __init__(self, model):
        self.model = model

    def __call__(self, prompts, count, first_token):
        pages = sum((len(prompt) + count) // 32 + 2 for prompt in prompts)
        cache = transformers.ContinuousBatchingConfig(
            num_blocks=2 * pages, page_size=32, max_batch_tokens=256
        )
        settings = transformers.GenerationConfig(max_new_tokens=count, eos_token_id=-1)
        outputs = self.model.generate_batch(
            prompts, settings, continuous_batching_config=cache, progress_bar=False
        )
        by_prompt = {tuple(out.prompt_ids): out.generated_tokens for out in outputs.values()}
        return [by_prompt[tuple(prompt)] for prompt in prompts]


def chat(tokenizer, message):
    messages = [{"role": "user", "content": message}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def build(case, device):
    """Return the prompts, the count of new tokens, and the contestants, ours first."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    small = from_pretrained(SMALL, torch.float32, device=device)
    question = chat(tokenizer, "Explain how rainbows form, step by step.")
    if case == "lookup":
        prompt = chat(tokenizer, f"Repeat this text word for word:\n\n{PASSAGE}")
        lookup, plain = Ours(small, tokenizer, "prompt_lookup"), Ours(small, tokenizer)
        return [prompt], 64, {"prompt lookup": lookup, "plain": plain}
    if case == "draft":
        large = from_pretrained(LARGE, torch.float32, device=device)
        drafted, plain = Ours(large, tokenizer, small), Ours(large, tokenizer)
        return [question], 32, {"360M, 135M drafts": drafted, "360M": plain}
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32).to(device)
    peer.generation_config.eos_token_id = None
    contestants = {
        "engine": Ours(small, tokenizer),
        "engine, unpacked": Ours(small, tokenizer, pack_weights=False),
        "generate": Generate(peer),
        "generate_batch": GenerateBatch(peer),
    }
    if case == "single":
        return [question], 32, contestants
    # Each prompt starts with a token of its own, so none shares a prefix.
    text = tokenizer.encode(" ".join([PASSAGE] * 5))
    lengths = np.random.default_rng(0).permutation(np.linspace(5, 250, 32).astype(int))
    return [[1000 + i, *text[i : i + n - 1]] for i, n in enumerate(lengths)], 32, contestants


def timed(contestant, prompts, count, device):
    """Return the tokens, the seconds for all, and the median seconds to a prompt's first one."""
    firsts, start = [], time.perf_counter()
    tokens = contestant(prompts, count, lambda: firsts.append(time.perf_counter() - start))
    backends.synchronize(device)
    seconds = time.perf_counter() - start
    assert [len(each) for each in tokens] == [count] * len(prompts)
    return tokens, seconds, statistics.median(firsts) if firsts else None


def measure(case, device, rounds):
    prompts, count, contestants = build(case, device)
    for contestant in contestants.values():
        timed(contestant, [prompts[0][:8]], 2, device)
    turns = [
        [timed(c, prompts, count, device) for c in contestants.values()] for _ in range(rounds)
    ]
    rows, ours = [], None
    for name, runs in zip(contestants, zip(*turns, strict=True), strict=True):
        tokens, seconds, firsts = zip(*runs, strict=True)
        ours = ours or statistics.median(seconds)
        rows.append(
            {
                "case": case,
                "contestant": name,
                "tokens/s": round(len(prompts) * count / statistics.median(seconds), 1),
                "first token (ms)": firsts[0] and round(1e3 * statistics.median(firsts)),
                "speed-up": round(statistics.median(seconds) / ours, 2),
                "same tokens": all(each == turns[0][0][0] for each in tokens),
            }
        )
    return rows


def main():
    cases = ("single", "batch", "lookup", "draft")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=cases, help=f"some of {', '.join(cases)}")
    parser.add_argument("--rounds", type=positive_int, default=3)
    parser.add_argument("--device", choices=("npu", "cuda", "cpu"))
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(cases):
        parser.error(f"{sorted(unknown)} are not among the cases {cases}")
    transformers.logging.set_verbosity_error()
    device = backends.select_device(args.device)
    rows = [row for case in args.cases for row in measure(case, device, args.rounds)]
    caption = "speed-up: of the case's first row over this one"
    table = Table(*rows[0], title=backends.describe_device(device), caption=caption)
    for row in rows:
        table.add_row(*("" if value is None else str(value) for value in row.values()))
    Console().print(table)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    with one_line_errors("generation"):
        main()
