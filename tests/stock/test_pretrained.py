"""Pretrained stock models on real input: four ranks give what one process does."""

import wave
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoProcessor, WhisperForConditionalGeneration

from mindspeed_mm import stock
from mindspeed_mm.testing import run_ranks

pytestmark = pytest.mark.slow

WHISPER, DINO = "openai/whisper-tiny", "facebook/dinov2-small"
SPEECH = Path(__file__).with_name("speech.wav")  # speech.txt has its credit


def watch_tokens(linear):
    """Return a list that gets the number of tokens that this rank multiplies, in each call."""
    tokens = []

    def note(_, args):
        tokens.append(getattr(args[0], "local", args[0]).shape[1])

    linear.register_forward_pre_hook(note)
    return tokens


def transcribe(model, features):
    tokens = watch_tokens(model.model.encoder.layers[-1].fc1)
    output = model.generate(
        features, language="en", return_dict_in_generate=True, output_logits=True
    )
    return output.sequences, torch.cat(output.logits), tokens


def transcribe_on_ranks(_, features):
    model = stock.parallelize(WhisperForConditionalGeneration.from_pretrained(WHISPER))
    with pytest.warns(stock.ReplicationWarning, match="KV cache"):  # the decoder's
        result = transcribe(model, features)
    return *result, stock.report(model, features, decoder_input_ids=result[0], use_cache=False)


def test_whisper_transcribes_speech():
    processor = AutoProcessor.from_pretrained(WHISPER)
    with wave.open(str(SPEECH)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
        audio = processor(samples, sampling_rate=file.getframerate(), return_tensors="pt")
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    expected_ids, expected_logits, all_tokens = transcribe(model, audio.input_features)
    assert all_tokens == [1500]

    ranks = run_ranks(transcribe_on_ranks, audio.input_features, cp=4, timeout=600)

    for ids, logits, tokens, report in ranks:
        text = processor.decode(ids[0], skip_special_tokens=True)
        print(f"{text!r}: the logits differ by {(logits - expected_logits).abs().max():.1e}.")
        assert processor.tokenizer.normalize(text) == "he was not an ill disposed young man"
        assert_close(ids, expected_ids)
        assert_close(logits, expected_logits, atol=1e-3, rtol=0)
        assert tokens[0] == 375
        assert not report.gathers_in_blocks


@torch.no_grad()
def embed(model, pixels):
    tokens = watch_tokens(model.encoder.layer[-1].mlp.fc1)
    return dict(model(pixels)), tokens[0]


def embed_on_ranks(_, pixels):
    model = stock.parallelize(AutoModel.from_pretrained(DINO))
    return *embed(model, pixels), stock.report(model, pixels)


def test_dinov2_embeds_a_photograph():
    processor = AutoProcessor.from_pretrained(DINO)
    pixels = processor(skimage.data.chelsea(), return_tensors="pt").pixel_values
    expected, _ = embed(AutoModel.from_pretrained(DINO), pixels)

    outputs, tokens, reports = zip(
        *run_ranks(embed_on_ranks, pixels, cp=4, timeout=600), strict=True
    )

    difference = outputs[0]["last_hidden_state"] - expected["last_hidden_state"]
    print(f"The embeddings differ by {difference.abs().max():.1e}.")
    assert_close(outputs, [expected] * 4, atol=1e-4, rtol=0)
    assert sorted(tokens) == [64, 64, 64, 65]
    assert not any(report.gathers_in_blocks for report in reports)
