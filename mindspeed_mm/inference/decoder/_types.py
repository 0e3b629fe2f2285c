"""The decoder's messages, whose fields are all numpy arrays."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class RequestValidationError(ValueError):
    """A request that cannot be served as it is."""


def _empty() -> Array:
    return np.array([])


def values_of(array: Any) -> list[Any]:
    """Return the elements of an array of any shape, or none for None."""
    return [] if array is None else np.ravel(array).tolist()


@dataclass
class Request:
    """A batch of prompts with their settings.

    Every field is an array, or None if it is not set. A scalar is `[batch, 1]`, and a list is
    `[batch, n]`. A field with one row applies to all prompts. The meanings below are those in
    `EngineDecoder`. It is greedy if none of `top_k`, `top_p` and `temperature` is set, if `top_k`
    is 1, if `temperature` is 0, or if both filters are 0.

    Args:
        text_input: the prompts, which are required. In an array of objects, a prompt may be a list
            of messages.
        decoder_text_input: not supported.
        image_input: the bytes of image files, `[batch, images]`, or uint8 pixels of
            `[batch, height, width, 3]`. It never holds paths.
        max_tokens: the most new tokens, which is required.
        bad_words: words that are never generated, with or without a space before them.
        stop_words: strings that end the generation.
        end_id: the EOS ids, instead of the model's. -1 turns EOS off.
        pad_id: the id with which `preprocess` pads the prompts.
        top_k: sample among this many best tokens. 0 turns the filter off.
        top_p: sample among the best tokens that reach this probability. 0 turns the filter off.
        temperature: what the logits are divided by before sampling.
        length_penalty: not supported, except at 0 or 1.
        repetition_penalty: as in transformers. 1 turns it off.
        min_length: the fewest new tokens before an EOS.
        return_log_probs: whether responses have `output_log_probs` and `cum_log_probs`.
        prompt_embedding_table: not supported.
        prompt_vocab_size: not supported.
        prompt_table_extra_id: not supported.
        embedding_bias_words: words whose tokens get a bias on their scores.
        embedding_bias_weights: the bias for each of those words.
        beam_width: must be 1.
        stream: whether the caller streams. It is only validated, since the decoder's own
            `streaming` decides.
        presence_penalty: subtracted once from the score of each token that has been generated.
        frequency_penalty: subtracted for each time that a token has been generated.
        random_seed: the seed for sampling.
        return_context_logits: whether the last response has the logits of the prompt.
        return_generation_logits: whether it has the logits of the new tokens.
        num_draft_tokens: how many tokens speculation proposes at a time.
        use_draft_logits: whether a `DraftRequest` carries logits. `EngineDecoder` ignores it.
        exclude_input_in_output: whether the text leaves out the prompt.
        skip_special_tokens: whether the text leaves out special tokens, which is the default.
        video_input: the bytes of video files, `[batch, videos]`. An entry may also be a `Video` of
            such bytes, or of those of its frames. It never holds paths.
    """

    text_input: Array = field(default_factory=_empty)
    decoder_text_input: Array | None = None
    image_input: Array | None = None
    max_tokens: Array | None = None
    bad_words: Array | None = None
    stop_words: Array | None = None
    end_id: Array | None = None
    pad_id: Array | None = None
    top_k: Array | None = None
    top_p: Array | None = None
    temperature: Array | None = None
    length_penalty: Array | None = None
    repetition_penalty: Array | None = None
    min_length: Array | None = None
    return_log_probs: Array | None = None
    prompt_embedding_table: Array | None = None
    prompt_vocab_size: Array | None = None
    prompt_table_extra_id: Array | None = None
    embedding_bias_words: Array | None = None
    embedding_bias_weights: Array | None = None
    beam_width: Array | None = None
    stream: Array | None = None
    presence_penalty: Array | None = None
    frequency_penalty: Array | None = None
    random_seed: Array | None = None
    return_context_logits: Array | None = None
    return_generation_logits: Array | None = None
    num_draft_tokens: Array | None = None
    use_draft_logits: Array | None = None
    exclude_input_in_output: Array | None = None
    skip_special_tokens: Array | None = None
    video_input: Array | None = None

    def validate(self) -> None:
        """Raise `RequestValidationError` unless the request is complete and consistent."""
        if not values_of(self.text_input):
            raise RequestValidationError("text_input is required. Give it at least one prompt.")
        if not (limits := values_of(self.max_tokens)):
            raise RequestValidationError("max_tokens is required. Give it a positive number.")
        if not all(isinstance(limit, int | float) and limit > 0 for limit in limits):
            raise RequestValidationError(f"max_tokens must be positive, but is {limits}.")
        for name in ("stream", "return_context_logits"):
            if any(values_of(self.num_draft_tokens)) and any(values_of(getattr(self, name))):
                raise RequestValidationError(
                    f"{name} is not supported with speculative decoding. "
                    f"Turn {name} off, or set num_draft_tokens to 0."
                )


@dataclass
class DraftRequest:
    """The `n` tokens that a draft model proposes. Both fields are None if it proposes nothing.

    Args:
        draft_input_ids: `[1, n]`.
        draft_logits: `[1, n, vocabulary]`, if the request sets `use_draft_logits`.
    """

    draft_input_ids: Array | None = None
    draft_logits: Array | None = None


@dataclass
class PreprocResponse:
    """The tokenised prompts of a request, which `preprocess` hands to the other hooks.

    `Decoder` itself reads only the inputs, their lengths, the stop words and `end_id`.

    Args:
        input_ids: `[batch, length]`, padded on the right.
        decoder_input_ids: the same for the decoder of an encoder-decoder model.
        input_lengths: `[batch, 1]`, the lengths without padding.
        decoder_input_lengths: the same for `decoder_input_ids`.
        bad_words_list: `[batch, words, length]`, token ids padded with -1.
        stop_words_list: the same for the words that end the generation.
        embedding_bias: a bias on the scores of the vocabulary.
        end_id: the EOS ids.
        pad_id: the id of the padding.
        prompt_table_extra_ids: the ids of a prompt table's entries.
        pixel_values: the processed images.
    """

    input_ids: Array = field(default_factory=_empty)
    decoder_input_ids: Array | None = None
    input_lengths: Array = field(default_factory=_empty)
    decoder_input_lengths: Array | None = None
    bad_words_list: Array | None = None
    stop_words_list: Array | None = None
    embedding_bias: Array | None = None
    end_id: Array | None = None
    pad_id: Array | None = None
    prompt_table_extra_ids: Array | None = None
    pixel_values: Array | None = None

    @classmethod
    def with_new_inputs(
        cls,
        other: PreprocResponse,
        input_ids: Array | None = None,
        input_lengths: Array | None = None,
    ) -> PreprocResponse:
        """Return a copy of `other` with new inputs.

        Args:
            other: the response to copy.
            input_ids: `[batch, length]`. None keeps those of `other`.
            input_lengths: `[batch, 1]`. None keeps those of `other`.
        """
        return replace(
            other,
            input_ids=other.input_ids if input_ids is None else input_ids,
            input_lengths=other.input_lengths if input_lengths is None else input_lengths,
        )


@dataclass
class MultimodalEncResponse:
    """What a subclass's image encoder hands to its hooks for generation.

    Args:
        prompt_embedding_table: the features of the images.
        prompt_vocab_size: the number of rows of that table.
    """

    prompt_embedding_table: Array | None = None
    prompt_vocab_size: Array | None = None


@dataclass
class GenerationResponse:
    """The tokens that a hook for generation has produced.

    Args:
        output_ids: `[batch, beam, length]`.
        sequence_length: `[batch, beam]`, the lengths without padding.
        cum_log_probs: `[batch, beam]`, the sum of the log-probabilities of the new tokens so far.
        output_log_probs: `[batch, beam, steps]`, the log-probability of each new token.
        context_logits: `[batch, prompt length, vocabulary]`.
        generation_logits: `[batch, beam, steps, vocabulary]`.
        batch_index: `[batch, 1]`, the index of the prompt in its request.
    """

    output_ids: Array = field(default_factory=_empty)
    sequence_length: Array = field(default_factory=_empty)
    cum_log_probs: Array | None = None
    output_log_probs: Array | None = None
    context_logits: Array | None = None
    generation_logits: Array | None = None  # [batch, beam, steps, vocabulary]
    batch_index: Array | None = None


@dataclass(eq=False)
class Response:
    """The text of a response, with the other outputs that were asked for.

    `==` compares the arrays by value.

    Args:
        text_output: the text, as an array of strings.
        cum_log_probs: `[batch, beam]`, the sum of the log-probabilities of the new tokens so far.
        output_log_probs: `[batch, beam, steps]`, the log-probability of each new token.
        context_logits: `[batch, prompt length, vocabulary]`.
        generation_logits: `[batch, beam, steps, vocabulary]`.
        batch_index: `[batch, 1]`, the index of the prompt in its request.
    """

    text_output: Array = field(default_factory=_empty)
    cum_log_probs: Array | None = None
    output_log_probs: Array | None = None
    context_logits: Array | None = None
    generation_logits: Array | None = None
    batch_index: Array | None = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Response):
            return NotImplemented
        names = (field.name for field in fields(Response))
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in names)
