"""Tiny tokenizers and models, and transformers' own generation as the reference."""

import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GenerationConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from mindspeed_mm.inference import InferenceConfig, InferenceEngine

PROMPTS = [
    "the cat sat on the mat",
    "a",
    "the quick brown fox jumps over the lazy dog, and the dog does not mind at all",
    "介绍一下北京",
    "the cat sat on the mat and looked at the dog",
    "one two three one two three one two",
]
EOS = 1
_CHAT = "{% for m in messages %}<s>user: {{ m.content }}\n{% endfor %}assistant:"


@functools.cache
def byte_tokenizer(*special):
    """Byte-level BPE, in which a Chinese character is three tokens. Treat it as read-only."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=290,
        special_tokens=["<s>", "</s>", *special],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([text for text in PROMPTS if text.isascii()], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=_CHAT
    )


@functools.cache
def piece_tokenizer():
    """As Llama 2's: a word's token holds its space, the first space is dropped, bytes fall back."""
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def tiny_model(family=LlamaForCausalLM, seed=0, **options):
    """Weights this large make each token depend on all before it."""
    sizes = {
        "vocab_size": 290,
        "hidden_size": 48,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "max_position_embeddings": 256,
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "eos_token_id": EOS,
    }
    torch.manual_seed(seed)
    return family(family.config_class(**sizes | options)).eval()


def similar_model(model, noise=0.02):
    """Return a draft for `model` that is often right, and often wrong."""
    draft = type(model)(model.config).eval()
    generator = torch.Generator().manual_seed(1)
    state = model.state_dict().items()
    draft.load_state_dict(
        {k: v + noise * torch.randn(v.shape, generator=generator) for k, v in state}
    )
    return draft


def engine_for(model, draft=None, **config):
    config = InferenceConfig(**{"block_size": 4} | config)
    return InferenceEngine(model, byte_tokenizer(), config, draft=draft)


def complete(engine, prompts=PROMPTS, **settings):
    engine.add_request(prompts=prompts, generation_config={"max_new_tokens": 12} | settings)
    return engine.complete()


def tokens_of(results):
    return [result.token_ids for result in results]


def reference(model, prompt, tokenizer=None, **settings):
    """Return transformers' whole output for one prompt, run alone."""
    tokenizer = tokenizer or byte_tokenizer()
    inputs = {"input_ids": tokenizer(prompt, return_tensors="pt").input_ids}
    return reference_on(model, inputs, tokenizer, **settings)


def reference_on(model, inputs, tokenizer=None, **settings):
    transformers.logging.set_verbosity_error()
    settings = {"max_new_tokens": 12, "return_dict_in_generate": True} | settings
    output = model.generate(
        **inputs, generation_config=GenerationConfig(**settings), tokenizer=tokenizer
    )
    output.new_tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    return output


def reference_tokens(model, prompts=PROMPTS, tokenizer=None, **settings):
    return [reference(model, prompt, tokenizer, **settings).new_tokens for prompt in prompts]
