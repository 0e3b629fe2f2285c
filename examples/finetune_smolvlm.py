"""Fine-tune SmolVLM with LoRA on several ranks. transformers can load the exported model.

    python examples/finetune_smolvlm.py --output runs/smolvlm [--data samples.jsonl]

Each line of the data is a conversation, or one question, with paths relative to that file:

    {"messages": [{"role": "user", "content": "<image>Who is this?"},
                  {"role": "assistant", "content": "Chelsea."}], "images": ["cat.jpg"]}
    {"image": "cat.jpg", "question": "Who is this?", "answer": "Chelsea."}

A CSV or Parquet file has the same names as columns. Without data, it learns the answers for two
photographs of scikit-image. OUTPUT is the merged model, and PEFT loads OUTPUT/adapter.
"""

import argparse
from pathlib import Path

import torch
from readers.batches import make_batch
from readers.conversations import conversation_of, read_conversations
from readers.ranks import is_first_rank, map_on_ranks, report
from readers.rows import add_encoding_argument, naming
from transformers import AutoProcessor

from mindspeed_mm import random
from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.layout import add_layout_arguments, launch_layout, positive_int
from mindspeed_mm.models import from_pretrained, labels_per_replica
from mindspeed_mm.models.common.lora import add_lora, save_adapter


def built_in_conversations():
    import skimage.data

    # Photographs by Stefan van der Walt and by Rachel Michetti, both CC0.
    samples = [
        (skimage.data.chelsea(), "Who is this?", "Chelsea, who owns the house."),
        (skimage.data.coffee(), "What is this for?", "For whoever reviews the next patch."),
    ]
    rows = [{"images": [image], "question": q, "answer": a} for image, q, a in samples]
    return [conversation_of("A built-in sample", row, Path()) for row in rows]


def check_conversations(processor, conversations):
    """Find a damaged image now, rather than hours into the run."""

    def check(conversation):
        with naming(conversation.place):
            make_batch(processor, [conversation])

    map_on_ranks(check, conversations)


def export(model, processor, folder):
    model.save_pretrained(folder)
    save_adapter(model, folder / "adapter")
    if is_first_rank():
        for each in (folder, folder / "adapter"):
            # The model has learnt from images that were split, or not, as this processor says.
            processor.save_pretrained(each)
            processor.image_processor.save_pretrained(each)  # the file that older readers take
    report(f"exported to {folder}, merged, and the adapter alone to {folder / 'adapter'}")


def train(parallel, args):
    processor = AutoProcessor.from_pretrained(args.model, do_image_splitting=args.split_images)
    conversations = args.conversations
    check_conversations(processor, conversations)

    random.set_random_seed(args.seed)
    model = from_pretrained(args.model, torch.float32).train()
    add_lora(model, args.lora_rank, alpha=2 * args.lora_rank, targets="text_model.layers.*")
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=args.learning_rate)

    for step in range(args.steps):
        # All ranks of a replica pass the same full samples, and the model shards them.
        first = (step * parallel.dp_size + parallel.dp_rank) * args.batch_size
        indices = [(first + i) % len(conversations) for i in range(args.batch_size)]
        batch = make_batch(processor, [conversations[index] for index in indices])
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

    export(model, processor, args.output)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a hub name or a folder")
    add("--data", type=Path, help="a JSON Lines, CSV or Parquet file (default: two samples)")
    add_encoding_argument(parser)
    add("--output", type=Path, required=True, help="the folder for the export")
    add("--steps", type=positive_int, default=5)
    add("--batch-size", type=positive_int, default=2, help="samples a replica and step")
    add("--lora-rank", type=positive_int, default=8)
    add("--learning-rate", type=float, default=5e-4)
    add("--split-images", action="store_true", help="up to 17 tiles an image instead of one")
    add("--seed", type=int, default=0)
    add_layout_arguments(parser, tp=2, cp=2)
    args = parser.parse_args()
    if args.encoding and not args.data:
        parser.error("--encoding is that of --data. Pass both, or neither.")
    with one_line_errors("finetune_smolvlm"):
        if args.data:
            args.conversations = read_conversations(args.data, args.encoding)
        else:
            args.conversations = built_in_conversations()
        args.output.mkdir(parents=True, exist_ok=True)  # so that it cannot fail after training
        launch_layout(train, args)


if __name__ == "__main__":
    main()
