"""The decoder's types, and its loop on scripted models."""

import numpy as np
import pytest

from mindspeed_mm.inference.decoder import (
    Decoder,
    DraftRequest,
    GenerationResponse,
    MultimodalEncResponse,
    PreprocResponse,
    Request,
    RequestValidationError,
    Response,
)

PROMPT = [3, 8]
NO_WORDS = np.zeros((1, 1, 0))


def scalar(value):
    return np.array([[value]])


def request_for(max_tokens=9, batch=1, **fields):
    arrays = {name: scalar(value) for name, value in fields.items()}
    return Request(np.array([["hi"]] * batch, object), max_tokens=scalar(max_tokens), **arrays)


def parsed(script):
    return [[int(token) for token in call.split()] for call in script.split(";")]


class Scripted(Decoder):
    """Its models return the prompt, the next entry of their script, and padding."""

    def __init__(self, drafts="", targets="", stop_words=NO_WORDS, end_id=None):
        super().__init__()
        self.drafts, self.targets = parsed(drafts), parsed(targets)
        self.stop_words, self.end_id = stop_words, end_id
        self.asked, self.inputs, self.proposals = [], [], []

    def preprocess(self, request):
        return PreprocResponse(
            input_ids=np.array([[*PROMPT, 0]]),
            input_lengths=scalar(len(PROMPT)),
            stop_words_list=np.array(self.stop_words),
            end_id=self.end_id,
        )

    def _draft_generate_non_streaming(self, preproc, request, num_draft_tokens):
        self.asked.append(num_draft_tokens)
        tokens = PROMPT + self.drafts.pop(0)
        logits = np.array(tokens, float).reshape(1, 1, -1, 1).repeat(5, axis=3)
        padded = np.array([[[*tokens, 0, 0]]])
        return GenerationResponse(padded, scalar(len(tokens)), generation_logits=logits)

    def _generate_non_streaming(self, preproc, request, draft_request, multimodal_enc_response):
        assert preproc.input_lengths.tolist() == [[preproc.input_ids.shape[1]]]
        self.inputs.append(preproc.input_ids[0].tolist())
        self.proposals.append(draft_request)
        tokens = PROMPT + self.targets.pop(0)
        return GenerationResponse(np.array([[tokens]]), scalar(len(tokens)))

    def _postprocess(self, tokens, sequence_lengths, gen_response):
        assert gen_response.sequence_length.tolist() == [[tokens.shape[2]]]
        return Response(text_output=tokens[0, 0, len(PROMPT) :])

    def speculate(self, max_tokens=9, **fields):
        request = request_for(max_tokens, num_draft_tokens=2, **fields)
        (response,) = self.decode(request, speculative_decoding=True)
        return response.text_output.tolist()


SCENARIOS = {
    "all accepted": (
        6,
        "40 41; 40 41 42 43 44",
        "40 41 42; 40 41 42 43 44 45",
        [2, 2],
        "40 41;43 44",
    ),
    "rejections": (4, "40 99; 40 41 98", "40 41; 40 41 42; 40 41 42 43", [2, 1], "40 99; 98;"),
    "no room to draft": (1, "", "40", [], ""),
    "target is draft": (9, "40 41; 40 41 42 43", "40 41 42; 40 41 42 43", [2, 2], "40 41; 43"),
    "no progress": (9, "40 99; 40 41 97 96", "40 41; 40 41", [2, 2], "40 99; 97 96"),
    "empty first proposal": (3, "; 40 41", "40; 40 41 42", [2, 1], "; 41"),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_speculative_scenario(name):
    max_tokens, drafts, targets, asked, proposals = SCENARIOS[name]
    decoder, outputs = Scripted(drafts, targets), parsed(targets)
    assert decoder.speculate(max_tokens) == outputs[-1]
    assert decoder.asked == asked
    assert decoder.inputs == [PROMPT + tokens for tokens in [[], *outputs[:-1]]]
    for draft, expected in zip(decoder.proposals, parsed(proposals), strict=True):
        assert draft.draft_input_ids.tolist() == [expected] if expected else draft == DraftRequest()
        assert draft.draft_logits is None


@pytest.mark.parametrize(
    ("ending", "result"),
    [
        ({"stop_words": [[[41, 42]]]}, [40, 41, 42]),
        ({"stop_words": [[[40, 41]]]}, [40, 41]),
        ({"stop_words": [[[8, 40], [41, -1]]]}, [40, 41]),  # the first word starts in the prompt
        ({"end_id": scalar(40)}, [40]),
    ],
)
def test_speculation_ends_at_the_first_stop_word_or_eos(ending, result):
    decoder = Scripted("40 41", "40 41 42", **ending)
    assert decoder.speculate() == result
    assert (decoder.asked, len(decoder.inputs)) == ([2], 1)


def test_draft_logits_go_with_the_proposed_tokens():
    decoder = Scripted(*SCENARIOS["target is draft"][1:3])
    decoder.speculate(use_draft_logits=True)
    assert [d.draft_logits.shape for d in decoder.proposals] == [(1, 2, 5), (1, 1, 5)]
    assert [d.draft_logits[0, :, 0].tolist() for d in decoder.proposals] == [[40, 41], [43]]


def test_speculation_takes_one_prompt():
    with pytest.raises(RequestValidationError, match="one prompt at a time"):
        next(Scripted().decode(request_for(batch=2), speculative_decoding=True))


class Streaming(Decoder):
    """It leaves out the hooks of speculation."""

    items = ((0, [1]), (1, [7]), (0, [2, 3]), (1, [8]))

    def preprocess(self, request):
        return PreprocResponse()

    def _multimodal_enc_generate(self, request):
        return MultimodalEncResponse(prompt_vocab_size=scalar(4))

    def _generate(self, preproc, request, draft_request=None, multimodal_enc_response=None):
        self.encoded = multimodal_enc_response
        for index, tokens in self.items:
            yield GenerationResponse(np.array([[tokens]]), batch_index=scalar(index))

    def _postprocess(self, tokens, sequence_lengths, gen_response):
        return tokens[0, 0].tolist(), None if sequence_lengths is None else sequence_lengths.item()


@pytest.mark.parametrize(("streaming", "batch"), [(True, 1), (False, 2)])
def test_a_stream_or_a_batch_has_a_response_per_item(streaming, batch):
    decoder = Streaming(streaming, accumulate=not streaming)
    responses = list(decoder.decode(request_for(batch=batch), is_multimodal=streaming))
    assert responses == [(tokens, None) for _, tokens in Streaming.items]
    assert (decoder.encoded is not None) == streaming


def test_tokens_accumulate_per_prompt_and_per_request():
    decoder, expected = Streaming(True, True), [([1], 1), ([7], 1), ([1, 2, 3], 3), ([7, 8], 2)]
    assert list(decoder.decode(request_for())) == list(decoder.decode(request_for())) == expected
    item = GenerationResponse(np.array([[[9]]]))
    assert decoder.postprocess(item) == ([1, 2, 3, 9], 4)
    decoder.reset_decoder()
    assert decoder.postprocess(item) == ([9], 1)
    with pytest.raises(ValueError, match="one beam"):
        decoder.postprocess(GenerationResponse(np.zeros((1, 2, 1))))


def test_a_missing_hook_is_named():
    with pytest.raises(NotImplementedError, match="Streaming to define _generate_non_streaming"):
        next(Streaming().decode(request_for()))


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (Request(), "text_input is required"),
        (Request(text_input=scalar("hi")), "max_tokens is required"),
        (request_for(0), "max_tokens must be positive"),
        (request_for(num_draft_tokens=2, stream=True), "stream is not supported"),
        (request_for(num_draft_tokens=2, return_context_logits=True), "return_context_logits"),
    ],
)
def test_validation(request_, message):
    with pytest.raises(RequestValidationError, match=message):
        request_.validate()


def test_valid_requests():
    request_for(num_draft_tokens=2).validate()
    request_for(num_draft_tokens=2, stream=False, return_generation_logits=True).validate()
    request_for(num_draft_tokens=0, stream=True).validate()


def test_responses_compare_by_value():
    assert Response(np.array(["a"])) == Response(np.array(["a"], object))
    assert Response(np.array(["a"])) != Response(np.array(["b"]))
    assert Response(np.array(["a"])) != Response(np.array(["a"]), batch_index=scalar(0))


def test_new_inputs_keep_every_other_field():
    old = PreprocResponse(input_ids=scalar(1), input_lengths=scalar(1), embedding_bias=scalar(0.5))
    new = PreprocResponse.with_new_inputs(old, np.array([[1, 2]]), scalar(2))
    assert (new.input_ids.tolist(), old.input_ids.tolist()) == ([[1, 2]], [[1]])
    assert new.embedding_bias is old.embedding_bias
