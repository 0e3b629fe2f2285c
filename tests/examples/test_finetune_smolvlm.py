import io
import json
import re
import subprocess
import sys
from argparse import Namespace
from contextlib import redirect_stdout

import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import finetune_smolvlm
from mindspeed_mm.testing import run_ranks
from tests.models.oracle import photograph, randomise
from tests.processes import environment

WORDS = "<pad> <unk> <image> <fake_token_around_image> <global-img> <end_of_utterance>"
WORDS += " user assistant what is this a cat green square"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% for c in m.content %}{{ c.text or '<image>' }} "
    "{% endfor %}<end_of_utterance> {% endfor %}{{ 'assistant' if add_generation_prompt }}"
)
SAMPLES = [
    {"image": "cat.jpg", "question": "what is this", "answer": "this is a cat"},
    {"image": "green.png", "question": "what", "answer": "green square"},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model with its processor, and two samples as Windows would save them."""
    folder = tmp_path_factory.mktemp("smolvlm")
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS.split())}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    tokenizer.add_special_tokens({"extra_special_tokens": WORDS.split()[2:6]})
    edge = {"longest_edge": 16}
    images = transformers.Idefics3ImageProcessorPil(size=edge, max_image_size=edge)
    processor = transformers.Idefics3Processor(images, tokenizer, 4, chat_template=TEMPLATE)
    processor.save_pretrained(folder)
    sizes = {"hidden_size": 24, "num_attention_heads": 3, "intermediate_size": 29}
    config = transformers.Idefics3Config(
        vision_config=sizes | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4},
        text_config=sizes | {"num_hidden_layers": 2, "vocab_size": 23, "model_type": "llama"},
        image_token_id=2,
        pad_token_id=0,
    )
    randomise(transformers.Idefics3ForConditionalGeneration(config)).save_pretrained(folder)
    photograph().save(folder / "cat.jpg")
    Image.new("RGB", (9, 20), "green").save(folder / "green.png")
    lines = "".join(f"{json.dumps(sample)}\n\n" for sample in SAMPLES)
    (folder / "data.jsonl").write_text(lines, encoding="utf-8-sig", newline="\r\n")
    return folder


@torch.no_grad()
def loss_in_transformers(folder, samples):
    processor = transformers.AutoProcessor.from_pretrained(folder, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return model(**finetune_smolvlm.make_batch(processor, samples)).loss.item()


def losses_in(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


@pytest.mark.parametrize("side", ["left", "right"])
def test_only_answers_are_labelled(folder, side):
    processor = transformers.AutoProcessor.from_pretrained(folder, do_image_splitting=False)
    processor.tokenizer.padding_side = side
    samples = finetune_smolvlm.stored_samples(folder / "data.jsonl")
    labels = finetune_smolvlm.make_batch(processor, samples).labels
    answers = [processor.decode(row[row != -100]) for row in labels]
    assert answers == [f"{sample['answer']} <end_of_utterance>" for sample in SAMPLES]


def test_the_loss_falls_and_transformers_loads_the_export(folder, tmp_path):
    samples = finetune_smolvlm.stored_samples(folder / "data.jsonl")
    options = {"batch_size": 1, "lora_rank": 4, "learning_rate": 1e-2, "split_images": False}
    args = Namespace(model=folder, samples=samples, output=tmp_path, steps=8, seed=0, **options)

    def train(parallel):
        with redirect_stdout(io.StringIO()) as output:
            finetune_smolvlm.train(parallel, args)
        return output.getvalue()

    losses = losses_in(run_ranks(train, tp=2, dp=2)[0])
    assert losses[0] == pytest.approx(loss_in_transformers(folder, samples), abs=1e-4)
    assert loss_in_transformers(tmp_path, samples) < losses[-1] < 0.6 * losses[0]


@pytest.mark.slow
def test_the_command_fine_tunes_the_real_model(tmp_path):
    command = [sys.executable, finetune_smolvlm.__file__, "--output", tmp_path, "--steps=3"]
    output = subprocess.check_output(command, env=environment(), text=True)
    print(output)
    losses = losses_in(output)
    assert loss_in_transformers(tmp_path, finetune_smolvlm.built_in_samples()) < losses[-1]
    assert losses[-1] < 0.9 * losses[0]
