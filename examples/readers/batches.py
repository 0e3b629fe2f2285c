"""Turn conversations into a batch whose labels are the answers."""

import torch

from mindspeed_mm.inference import read_image


def make_batch(processor, conversations):
    """Return the model's inputs, with labels on the answers alone."""
    texts = [processor.apply_chat_template(each.messages) for each in conversations]
    images = [[read_image(image) for image in each.images] for each in conversations]
    batch = processor(
        text=texts, images=images if any(images) else None, padding=True, return_tensors="pt"
    )
    batch["labels"] = torch.full_like(batch.input_ids, -100)
    end_of_turn = processor.tokenizer.convert_tokens_to_ids(processor.end_of_utterance_token)
    for row, conversation in enumerate(conversations):
        ids = batch.input_ids[row]
        ends = ((ids == end_of_turn) & batch.attention_mask[row].bool()).nonzero()[:, 0]
        for prompt, answer in _answers(processor, conversation.messages, end_of_turn):
            # The images have grown to many tokens by now, so count from the end of the turn.
            start = ends[prompt.count(end_of_turn)] - answer.index(end_of_turn)
            batch["labels"][row, start : start + len(answer)] = torch.tensor(answer)
    return batch


def _answers(processor, messages, end_of_turn):
    """Yield the tokens before each answer, and those of the answer."""
    for index, message in enumerate(messages):
        if index and message["role"] == "assistant":
            before = processor.apply_chat_template(messages[:index], add_generation_prompt=True)
            after = processor.apply_chat_template(messages[: index + 1])
            prompt, whole = processor.tokenizer([before, after]).input_ids
            if whole[: len(prompt)] != prompt or end_of_turn not in whole[len(prompt) :]:
                raise ValueError(
                    f"the chat template must write message {index + 1} as its prompt, the answer "
                    f"and {processor.end_of_utterance_token}. Use SmolVLM's template."
                )
            yield prompt, whole[len(prompt) :]
