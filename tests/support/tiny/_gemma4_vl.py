"""Gemma 4 with its tower. The small style clips each product and has an audio tower too; the large one standardizes."""

import json

import torch
from transformers import Gemma4Config, Gemma4ForConditionalGeneration

from tests.support.tiny._gemma import GEMMA_SHAPE, gemma_tokenizer, save_gemma
from tests.support.vocabularies import write_json

_NAMED = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "video": "<|video|>"}
_AUDIO = {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"}
_BOUNDS = {"input_min": -2.0, "input_max": 2.5, "output_min": -1.75, "output_max": 1.5}


def build(folder, large=False):
    markers = ("<|turn>", "<turn|>", "<|channel>", "<channel|>", *_NAMED.values(), *_AUDIO.values())
    ids = gemma_tokenizer(folder, markers, "google-gemma-4-31B-it", plain_tokens_are_added=False)
    named, path = {f"{key}_token": token for key, token in (_NAMED | _AUDIO).items()}, folder / "tokenizer_config.json"
    write_json(path, json.loads(path.read_text()) | {"extra_special_tokens": named})
    text = {
        "layer_types": ["sliding_attention", "full_attention"],
        "intermediate_size": 256,
        "global_head_dim": 256,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 0 if large else 64,
        "vocab_size_per_layer_input": GEMMA_SHAPE["vocab_size"],
        "use_bidirectional_attention": "vision" if large else None,
    }
    tower = {"hidden_size": 128, "intermediate_size": 320, "num_hidden_layers": 2, "position_embedding_size": 512}
    tower |= {"num_attention_heads": 2, "num_key_value_heads": 2, "default_output_length": 280}
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
    config = Gemma4Config(
        text_config=GEMMA_SHAPE | text,
        vision_config=tower | {"use_clipped_linears": not large, "standardize": large},
        audio_config=None if large else audio,
        **{f"{key}_token_id": ids[token] for key, token in _NAMED.items()},
    )
    model = Gemma4ForConditionalGeneration(config)
    for layer in (*model.model.language_model.layers, *model.model.vision_tower.encoder.layers):
        torch.nn.init.zeros_(layer.self_attn.q_norm.weight)  # as in the text model
    for index, (name, buffer) in enumerate(model.model.vision_tower.named_buffers()):
        if (leaf := name.rpartition(".")[2]) in _BOUNDS:
            buffer.fill_(_BOUNDS[leaf] * (1 + index / 64))
        elif leaf.startswith("std_"):
            buffer.copy_(torch.linspace(0.5, 1.5 + index, len(buffer)))
    save_gemma(model, folder, [ids["<eos>"], ids["<turn|>"]])

    pixels = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    processor = {
        "processor_class": "Gemma4Processor",
        "image_processor": pixels | {"image_processor_type": "Gemma4ImageProcessor"},
        "video_processor": pixels | {"video_processor_type": "Gemma4VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    }
    write_json(folder / "processor_config.json", processor)
