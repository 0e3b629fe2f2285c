import io
import json
import re
import subprocess
import sys
from argparse import Namespace
from contextlib import redirect_stdout

import datasets
import peft
import pytest
import torch
import transformers
from PIL import Image
from readers.batches import make_batch
from readers.conversations import read_conversations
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
IMAGE = {"type": "image"}


def chat(*contents, **more):
    roles = ["user", "assistant"] * len(contents)
    return {
        "messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    } | more


def text(words):
    return {"type": "text", "text": words}


CHATS = [
    chat(
        "<image> what",
        "a cat",
        "this <image> <image>",
        "green",
        images=["cat.jpg", "green.png", "cat.jpg"],
    ),
    chat("what is green", "a square", "what"),
    chat([text("what is"), IMAGE | {"image": "green.png"}], [text("a green square")]),
    chat("what", "this"),
]
ANSWERS = [["a cat", "green"], ["a square"], ["a green square"], ["this"]]


def write(file, rows):
    lines = "".join(f"{json.dumps(row)}\n\n" for row in rows)
    file.write_text(lines, encoding="utf-8-sig", newline="\r\n")
    return file


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model with its processor, and data as Windows would save them."""
    folder = tmp_path_factory.mktemp("smolvlm")
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS.split())}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    tokenizer.add_special_tokens({"extra_special_tokens": WORDS.split()[2:6]})
    edge = {"longest_edge": 16}
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size=edge)
    processor = transformers.Idefics3Processor(images, tokenizer, 4, chat_template=TEMPLATE)
    processor.save_pretrained(folder)
    images.save_pretrained(folder)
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
    write(folder / "data.jsonl", SAMPLES)
    write(folder / "chats.jsonl", CHATS)
    return folder


@torch.no_grad()
def loss_in_transformers(folder, conversations, adapter=None, **options):
    processor = transformers.AutoProcessor.from_pretrained(adapter or folder, **options)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter)
    return model(**make_batch(processor, conversations)).loss.item()


def splits_images(folder):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    older = json.loads((folder / "preprocessor_config.json").read_text())
    return {processor.image_processor.do_image_splitting, older["do_image_splitting"]}


def losses_in(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def labelled(processor, conversations):
    batch = make_batch(processor, conversations)
    counted = batch.labels != -100
    assert torch.equal(batch.labels[counted], batch.input_ids[counted])
    return [processor.decode(row[row != -100]) for row in batch.labels]


@pytest.mark.parametrize(("side", "split"), [("left", True), ("right", False)])
def test_only_answers_are_labelled(folder, side, split):
    processor = transformers.AutoProcessor.from_pretrained(folder, do_image_splitting=split)
    processor.tokenizer.padding_side = side
    chats = read_conversations(folder / "chats.jsonl") + read_conversations(folder / "data.jsonl")
    answers = ANSWERS + [[sample["answer"]] for sample in SAMPLES]
    expected = [" ".join(f"{answer} <end_of_utterance>" for answer in each) for each in answers]
    assert labelled(processor, chats) == expected
    assert labelled(processor, chats[1:]) == expected[1:]  # the first has no image
    assert labelled(processor, chats[1:2]) == expected[1:2]  # none has


def test_a_spreadsheet_and_a_parquet_file_give_the_same_batch(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    lines = [";".join(SAMPLES[0]), *(";".join(sample.values()) for sample in SAMPLES)]
    (folder / "data.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    rows = [
        chat([IMAGE, text(each["question"])], [text(each["answer"])])
        | {"images": [{"bytes": (folder / each["image"]).read_bytes(), "path": None}]}
        for each in SAMPLES
    ]
    table = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    table.to_parquet(tmp_path / "data.parquet")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    expected = make_batch(processor, read_conversations(folder / "data.jsonl"))
    for file in (folder / "data.csv", tmp_path / "data.parquet"):
        conversations = read_conversations(file)
        batch = make_batch(processor, [conversations[0], conversations[1]])
        torch.testing.assert_close(dict(batch), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("what"), "nothing to learn"),
        (chat("what", "a cat", images=["cat.jpg"]), r"lists 1 image\(s\).* 0 place"),
        (chat("<image>", "a cat"), r"lists 0 image\(s\).* 1 place"),
        (chat("<image>", "a cat", images=["dog.jpg"]), "no file .*dog.jpg"),
        (chat("what", "<image>", images=["cat.jpg"]), "an answer has an image"),
        (chat([{"type": "video"}], "a cat"), "'video'.* is neither"),
        ({"messages": [{"role": "gpt", "content": "a"}]}, "the role 'gpt'"),
        ({"messages": [{"role": "user", "content": "a", "weight": 0}]}, "just a 'role'.*weight"),
        ({"image": "cat.jpg", "question": "what"}, "'answer' is missing"),
        (
            {"file_name": "cat.jpg", "question": "what", "answer": "a"},
            "'file_name' would be passed",
        ),
    ],
)
def test_a_bad_row_is_named(folder, row, message):
    with pytest.raises(ValueError, match=f"Line 3 of .*bad.jsonl: .*{message}"):
        read_conversations(write(folder / "bad.jsonl", [CHATS[0], row]))


def test_a_damaged_image_stops_every_rank_before_training(folder):
    (folder / "cut.jpg").write_bytes((folder / "cat.jpg").read_bytes()[:900])
    file = write(folder / "cut.jsonl", [*CHATS[:3], SAMPLES[0] | {"image": "cut.jpg"}])
    args = Namespace(model=folder, conversations=read_conversations(file), split_images=False)

    def train(parallel):
        with pytest.raises(ValueError, match=r"Line 7 of .*cut.jsonl: The image .*cut.jpg"):
            finetune_smolvlm.train(parallel, args)

    run_ranks(train, tp=2, dp=2)


def test_the_loss_falls_and_transformers_and_peft_load_the_export(folder, tmp_path):
    chats = read_conversations(folder / "chats.jsonl")
    chats = [chats[i] for i in (0, 2, 1, 3)]  # the second replica sees no image
    options = {"batch_size": 2, "lora_rank": 4, "learning_rate": 1e-2, "split_images": False}
    args = Namespace(
        model=folder, conversations=chats, output=tmp_path, steps=12, seed=0, **options
    )

    def train(parallel):
        with redirect_stdout(io.StringIO()) as output:
            finetune_smolvlm.train(parallel, args)
        return output.getvalue()

    losses = losses_in(run_ranks(train, tp=2, dp=2)[0])
    print(losses)
    before = loss_in_transformers(folder, chats, do_image_splitting=False)
    assert losses[0] == pytest.approx(before, abs=1e-4)
    after = loss_in_transformers(tmp_path, chats)
    assert after < losses[-1] < 0.6 * losses[0]
    with_peft = loss_in_transformers(folder, chats, tmp_path / "adapter")
    assert with_peft == pytest.approx(after, abs=1e-4)
    assert splits_images(folder) == {True}
    assert splits_images(tmp_path) == splits_images(tmp_path / "adapter") == {False}


@pytest.mark.slow
def test_the_command_fine_tunes_the_real_model(folder, tmp_path):
    rows = [
        chat(
            "<image>Who is this?",
            "Chelsea.",
            "And this?<image>",
            "Zoë's square.",
            images=["cat.jpg", "green.png"],
        ),
        chat("What is the agent's number?", "007"),
    ]
    data = write(folder / "real.jsonl", rows)
    command = [sys.executable, finetune_smolvlm.__file__, "--output", tmp_path, "--steps=3"]
    output = subprocess.check_output([*command, "--data", data], env=environment(), text=True)
    print(output)
    losses, chats = losses_in(output), read_conversations(data)
    assert loss_in_transformers(tmp_path, chats) < losses[-1] < 0.9 * losses[0]
    assert splits_images(tmp_path) == {False}
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    end = "<end_of_utterance>\n"
    assert labelled(processor, chats) == [f" Chelsea.{end} Zoë's square.{end}", f" 007{end}"]
    built_in = labelled(processor, finetune_smolvlm.built_in_conversations())
    assert built_in[0] == f" Chelsea, who owns the house.{end}"
