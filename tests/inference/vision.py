"""Tiny vision-language models with transformers' own processors."""

import copy

import torch
from einops import rearrange
from transformers import (
    BatchFeature,
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    Qwen2_5_VLConfig,
    Qwen2_5_VLForConditionalGeneration,
    Qwen2_5_VLProcessor,
    Qwen2VLImageProcessorPil,
    Qwen3VLForConditionalGeneration,
    Qwen3VLMoeForConditionalGeneration,
    Qwen3VLProcessor,
)
from transformers.video_processing_utils import VideoProcessorMixin
from transformers.video_utils import make_batched_metadata, make_batched_videos

from tests.inference.helpers import EOS, byte_tokenizer, reference_on

_TEXT = {
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_QWEN_TOKENS = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
_CHAT = (
    "{% for message in messages %}{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'video' %}VIDEO"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}:"
    "{% endfor %}"
)


def smolvlm():
    tokenizer = copy.deepcopy(byte_tokenizer("<image>", "<fake_token_around_image>"))
    images = Idefics3ImageProcessorPil(do_image_splitting=False, size={"longest_edge": 32})
    images.max_image_size = {"longest_edge": 24}
    chat = _CHAT.replace("IMAGE", "<image>")
    processor = Idefics3Processor(images, tokenizer, image_seq_len=9, chat_template=chat)
    vision = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = Idefics3Config(
        vision_config=vision | {"num_hidden_layers": 1, "image_size": 24, "patch_size": 4},
        text_config=_TEXT | {"model_type": "llama", "vocab_size": len(tokenizer)},
        scale_factor=2,
        image_token_id=2,
        pad_token_id=0,
    )
    return _randomised(Idefics3ForConditionalGeneration(config)), processor


class _Frames(VideoProcessorMixin):
    """Stands in for Qwen's video processors, which need torchvision. It does not resize."""

    merge_size = temporal_patch_size = 2

    def preprocess(self, videos, video_metadata=None, do_sample_frames=True, **_):
        assert not do_sample_frames
        videos = make_batched_videos(videos)
        patches, grids = [], []
        for video in map(torch.tensor, videos):
            video = torch.cat([video, video[-1:]]) if len(video) % 2 else video
            cells = "(t f) (h i p) (w j q) c -> (t h w i j) (c f p q)"
            patches.append(rearrange(video / 127.5 - 1, cells, f=2, i=2, j=2, p=2, q=2))
            grids.append([size // 2 for size in video.shape[:3]])
        made = {"pixel_values_videos": torch.cat(patches), "video_grid_thw": torch.tensor(grids)}
        return BatchFeature(
            made | {"video_metadata": make_batched_metadata(videos, video_metadata)}
        )


class _AnyParts:
    def check_argument_for_proper_class(self, argument_name, argument):
        """The base class of video processors needs torchvision too."""


class _QwenProcessor(_AnyParts, Qwen2_5_VLProcessor):
    pass


class _Qwen3Processor(_AnyParts, Qwen3VLProcessor):
    pass


def _qwen_processor(kind):
    tokenizer = copy.deepcopy(byte_tokenizer(*_QWEN_TOKENS))
    images = Qwen2VLImageProcessorPil(patch_size=2, min_pixels=64, max_pixels=256)
    chat = _CHAT.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    chat = chat.replace("VIDEO", "<|vision_start|><|video_pad|><|vision_end|>")
    return kind(images, tokenizer, _Frames(), chat)


def qwen():
    processor = _qwen_processor(_QwenProcessor)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = Qwen2_5_VLConfig(
        text_config=_TEXT | {"vocab_size": len(processor.tokenizer), "rope_parameters": rope},
        vision_config=vision
        | {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [0], "out_hidden_size": 48},
        image_token_id=2,
        video_token_id=3,
        vision_start_token_id=4,
        vision_end_token_id=5,
    )
    return _randomised(Qwen2_5_VLForConditionalGeneration(config)), processor


def qwen3_processor():
    return _qwen_processor(_Qwen3Processor)


def qwen3(**experts):
    processor = qwen3_processor()
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 2, 1]}
    text = {"vocab_size": len(processor.tokenizer), "head_dim": 12, "rope_parameters": rope}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"patch_size": 2, "num_position_embeddings": 9, "out_hidden_size": 48}
    family = Qwen3VLMoeForConditionalGeneration if experts else Qwen3VLForConditionalGeneration
    config = family.config_class(
        text_config=_TEXT | text | experts,
        vision_config=vision | {"deepstack_visual_indexes": [0, 1]},
        image_token_id=2,
        video_token_id=3,
        vision_start_token_id=4,
        vision_end_token_id=5,
    )
    return _randomised(family(config)), processor


def _randomised(model):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(std=0.2, generator=generator)
    model.generation_config.suppress_tokens = [2, 3]  # transformers expects no new image tokens
    return model.eval()


def conversation(first, second):
    """Three turns. The arguments are the fields of its two image parts."""
    return [
        {"role": "user", "content": [{"type": "image", **first}, {"type": "text", "text": "what"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "the cat"}]},
        {"role": "user", "content": [{"type": "text", "text": "and"}, {"type": "image", **second}]},
    ]


def answer_to(model, processor, messages):
    """Return transformers' tokens."""
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(messages, add_generation_prompt=True, **options)
    return reference_on(model, inputs).new_tokens
