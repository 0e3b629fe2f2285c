"""Fine-tune SmolVLM with LoRA on several ranks, and export a model that transformers loads.

    python examples/finetune_smolvlm.py --output runs/smolvlm [--data samples.jsonl]

Each line of the data is {"image": "cat.jpg", "question": "...", "answer": "..."}, with paths
relative to that file. Without data, it learns the answers for two photographs of scikit-image.
"""

import argparse
import json
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoProcessor

from mindspeed_mm import random
from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.layout import add_layout_arguments, launch_layout, positive_int
from mindspeed_mm.inference import read_image
from mindspeed_mm.models import from_pretrained, labels_per_replica
from mindspeed_mm.models.common.lora import add_lora

FIELDS = ("image", "question", "answer")


def built_in_samples():
    import skimage.data

    # Photographs by Stefan van der Walt and by Rachel Michetti, both CC0.
    return [
        (skimage.data.chelsea(), "Who is this?", "Chelsea, who owns the house."),
        (skimage.data.coffee(), "What is this for?", "For whoever reviews the next patch."),
    ]


def stored_samples(file):
    samples = []
    for number, line in enumerate(file.read_text(encoding="utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        try:
            image, question, answer = (json.loads(line)[name].strip() for name in FIELDS)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(
                f"Line {number} of {file} is no JSON object with the texts {FIELDS}: {error!r}"
            ) from None
        if not (file.parent / image).is_file():
            raise ValueError(f"Line {number} of {file}: there is no file {file.parent / image}.")
        samples.append((file.parent / image, question, answer))
    if not samples:
        raise ValueError(f"{file} has no samples. See --help for what a line holds.")
    return samples


def make_batch(processor, samples):
    """Return the model's inputs, with labels on the answers alone."""
    texts, answer_lengths = [], []
    for _, question, answer in samples:
        chat = [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]},
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]
        prompt = processor.apply_chat_template(chat[:1], add_generation_prompt=True)
        texts.append(processor.apply_chat_template(chat))
        short, long = processor.tokenizer([prompt, texts[-1]]).input_ids
        answer_lengths.append([len(long) - len(short)])
    images = [[read_image(image)] for image, _, _ in samples]
    batch = processor(text=texts, images=images, padding=True, return_tensors="pt")
    is_token = batch.attention_mask.bool()
    tokens_after = is_token.sum(1, keepdim=True) - is_token.cumsum(1)
    is_answer = is_token & (tokens_after < torch.tensor(answer_lengths))
    batch["labels"] = batch.input_ids.masked_fill(~is_answer, -100)
    return batch


def train(parallel, args):
    def report(text):
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(text, flush=True)

    random.set_random_seed(args.seed)
    model = from_pretrained(args.model, torch.float32).train()
    processor = AutoProcessor.from_pretrained(args.model, do_image_splitting=args.split_images)
    add_lora(model, args.lora_rank, alpha=2 * args.lora_rank, targets="text_model.layers.*")
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=args.learning_rate)

    for step in range(args.steps):
        # All ranks of a replica pass the same samples whole, and the model splits them.
        first = (step * parallel.dp_size + parallel.dp_rank) * args.batch_size
        samples = [args.samples[(first + i) % len(args.samples)] for i in range(args.batch_size)]
        batch = make_batch(processor, samples)
        # The replicas' answers differ in length, and each token must count alike.
        count = labels_per_replica(batch.labels)
        loss = model(**batch.to(parallel.device), num_items_in_batch=count).loss
        loss.backward()
        parallel.reduce_gradients(model)
        norm = parallel.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mean = parallel.token_mean(loss.detach())  # of the replicas' losses
        report(f"step {step + 1}  loss {mean.item():.5f}  gradient norm {norm:.4f}")

    model.save_pretrained(args.output)
    report(f"exported to {args.output}, with the adapters merged and the processor beside them")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a hub name or a folder")
    add("--data", type=Path, help="a JSON Lines file (default: two built-in samples)")
    add("--output", type=Path, required=True, help="the folder for the export")
    add("--steps", type=positive_int, default=5)
    add("--batch-size", type=positive_int, default=2, help="samples a replica and step")
    add("--lora-rank", type=positive_int, default=8)
    add("--learning-rate", type=float, default=5e-4)
    add("--split-images", action="store_true", help="up to 17 tiles an image instead of one")
    add("--seed", type=int, default=0)
    add_layout_arguments(parser, tp=2, cp=2)
    args = parser.parse_args()
    with one_line_errors("finetune_smolvlm"):
        args.samples = stored_samples(args.data) if args.data else built_in_samples()
        args.output.mkdir(parents=True, exist_ok=True)  # so that it cannot fail after training
        launch_layout(train, args)


if __name__ == "__main__":
    main()
