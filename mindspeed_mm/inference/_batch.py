"""Run one step of the engine on a batch of requests."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from mindspeed_mm import backends
from mindspeed_mm.models.llama import TextGenerator

from ._blocks import BlockManager
from ._budget import CacheBudget
from ._config import InferenceConfig, Limits, check_experts, check_layout, limits_of
from ._drafts import DraftModel, look_up
from ._generation import ChosenToken, Generation
from ._penalties import TokenContext
from ._ranks import Ranks
from ._recurrent import bytes_per_state, recurrent_layers
from ._results import Update
from ._runner import ModelRunner, attention_layers, bytes_per_token
from ._sampling import choose
from ._scheduler import Chunk, Scheduler
from ._sequence import SequenceInput, SequenceState


class Batcher:
    """The requests that wait or run, and the caches and models that they run on."""

    def __init__(
        self, model: TextGenerator, draft: TextGenerator | None, config: InferenceConfig
    ) -> None:
        models = [model] if draft is None else [model, draft]
        check_layout(config, model.parallel)
        for each in models:
            check_experts(each)
        self._ranks = Ranks(model.parallel)
        self.is_recurrent = bool(recurrent_layers(model))
        self.limits = self._limits(models, config)
        shares = config.share_prefixes and not self.is_recurrent
        self.scheduler = Scheduler(
            BlockManager(self.limits.num_blocks, self.limits.block_size, shares),
            self.limits.max_batch_size,
            self.limits.max_batch_tokens,
        )
        self._runner = ModelRunner(model, self.limits, pack=config.pack_weights)
        self._runners, self._draft = [self._runner], None
        if draft is not None:
            check_layout(InferenceConfig(), draft.parallel)
            runner = ModelRunner(draft, self.limits, pack=config.pack_weights, sees_images=False)
            self._runners.append(runner)
            self._draft = DraftModel(runner, self._runner, self._ranks)
        self._generations: dict[SequenceState, Generation] = {}

    def _limits(self, models: list[TextGenerator], config: InferenceConfig) -> Limits:
        model = models[0]
        length = model.decoder.config.max_position_embeddings
        # Without attention the blocks hold nothing, so one is enough for a request.
        has_pages = any(map(attention_layers, models))
        default_size = backends.preferred_block_size(model.device) if has_pages else length
        block_size = config.block_size or default_size
        budget = CacheBudget(
            total=config.cache_bytes or backends.cache_budget(model.device),
            per_block=block_size * sum(map(bytes_per_token, models)),
            per_state=bytes_per_state(model),
        )
        budgets = [CacheBudget(*numbers) for numbers in self._ranks.gather(list(budget))]
        return limits_of(config, length, block_size, budgets)

    def add(self, generation: Generation) -> None:
        self._generations[generation.sequence] = generation
        self.scheduler.add(generation.sequence)

    def remove(self, generation: Generation) -> None:
        del self._generations[generation.sequence]
        self.scheduler.remove(generation.sequence)

    def step(self) -> list[Update]:
        """Schedule, draft, run the model, choose tokens, and record them.

        If the model raises, no request has lost or gained a token.
        """
        self.agree()
        chunks = self.scheduler.schedule()
        try:
            return self._run(chunks)
        except BaseException:
            if self.is_recurrent:  # some layers' states may have taken in the chunks already
                self.scheduler.rewind(chunks)
            raise

    def _run(self, chunks: list[Chunk]) -> list[Update]:
        generations = [self._generations[chunk.sequence] for chunk in chunks]
        with torch.inference_mode():
            drafts = self._propose(chunks, generations)
            work = list(zip(chunks, generations, drafts, strict=True))
            picks = iter(self._compute(work))
        updates = []
        for (sequence, _, stop), generation, draft in work:
            sequence.draft_lag = 0
            if stop < len(sequence.tokens):
                self.scheduler.mark_computed(sequence, stop)
                continue
            update = generation.extend(list(islice(picks, len(draft) + 1)), draft)
            updates.append(update)
            # The draft model never read its own last token.
            sequence.draft_lag = int(self._model_drafts(generation) and draft != [])
            self.scheduler.mark_computed(sequence, len(sequence.tokens) - 1)
            if update.result is not None:
                self.remove(generation)
        return updates

    def agree(self) -> None:
        """Compare the ranks' requests, and look for new weights, in a step's only host message."""
        running, waiting = self.scheduler.running, self.scheduler.waiting
        # Only the head of the queue can enter this step.
        near = [*running, *islice(waiting, self.scheduler.max_batch_size)]
        next_up = [self._generations[sequence] for sequence in near]
        requests = self._ranks.describe_requests(len(self._generations), next_up)
        changed = [runner.refresh() for runner in self._runners if waiting and not running]
        descriptions, stale = zip(*self._ranks.gather((requests, any(changed))), strict=True)
        if any(stale):
            self.scheduler.blocks.forget_prefixes()
        self._ranks.require_same_requests(descriptions)

    def _model_drafts(self, generation: Generation) -> bool:
        return self._draft is not None and not generation.settings.prompt_lookup

    def _propose(self, chunks: list[Chunk], generations: list[Generation]) -> list[list[int]]:
        found, counts = [], []
        for chunk, generation in zip(chunks, generations, strict=True):
            count, draft = generation.room_for_drafts if chunk.is_last else 0, []
            if count and not self._model_drafts(generation):
                draft, count = look_up(chunk.sequence.tokens, count), 0
            room = self.scheduler.reserve_drafts(chunk.sequence, count or len(draft))
            found.append(draft[:room])
            counts.append(min(count, room))
        if self._draft is None:
            return found
        drafted = self._draft.propose(chunks, generations, counts)
        return [one or other for one, other in zip(found, drafted, strict=True)]

    def _compute(self, work: Sequence[tuple[Chunk, Generation, list[int]]]) -> list[ChosenToken]:
        """Return the model's token after each finished chunk, and after each of its drafts."""
        feeds, contexts, sizes = [], [], []
        for chunk, generation, draft in work:
            sequence, start, stop = chunk
            ahead = range(len(draft) + 1 if chunk.is_last else 0)
            of_prompt = generation.missing_prompt_logits(start, stop)
            wanted = [*of_prompt, *(stop - 1 + i for i in ahead)]
            feeds.append(
                SequenceInput(sequence, start, sequence.tokens[start:stop] + draft, wanted)
            )
            contexts += [generation.context(draft[:i]) for i in ahead]
            sizes += [len(of_prompt), len(ahead)]
        logits = self._runner.run(feeds)
        if len(logits) > len(contexts):
            pieces = logits.split(sizes)
            of_prompts = torch.cat(pieces[::2]).cpu().split(sizes[::2])
            for (_, generation, _), of_prompt in zip(work, of_prompts, strict=True):
                generation.keep_prompt_logits(of_prompt)
            logits = torch.cat(pieces[1::2])
        return self._pick(logits, contexts) if contexts else []

    def _pick(self, logits: Tensor, contexts: list[TokenContext]) -> list[ChosenToken]:
        tokens, scores = choose(logits, contexts)
        logprobs = logits.log_softmax(-1).gather(-1, tokens[:, None])[:, 0]
        with_logits = [row for row, c in enumerate(contexts) if c.settings.output_logits]
        with_scores = [row for row, c in enumerate(contexts) if c.settings.output_scores]
        kept = [*(logits[row] for row in with_logits), *(scores[row] for row in with_scores)]
        # Float32 holds any token id exactly, so all results reach the host in one copy.
        results = torch.cat([tokens, logprobs, *kept])
        self._ranks.take_from_first(results[: 2 * len(tokens)])
        tokens, logprobs, *kept = results.cpu().split([len(x) for x in (tokens, logprobs, *kept)])
        logits_of = dict(zip(with_logits, kept[: len(with_logits)], strict=True))
        scores_of = dict(zip(with_scores, kept[len(with_logits) :], strict=True))
        return [
            ChosenToken(int(token), logprob, logits_of.get(row), scores_of.get(row))
            for row, (token, logprob) in enumerate(
                zip(tokens.tolist(), logprobs.tolist(), strict=True)
            )
        ]
