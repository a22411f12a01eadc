"""Gemma 3 with its tower. As in the published models, the image's own token lies beyond the SentencePiece model."""

import json
import re

from safetensors.torch import load_file, save_file
from transformers import AddedToken, AutoTokenizer, Gemma3Config, Gemma3ForConditionalGeneration

from tests.support.tiny._gemma import GEMMA_SHAPE, TURN_MARKERS, gemma_tokenizer, save_gemma
from tests.support.vocabularies import write_json

_NAMED = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<start_of_turn>{{ message['role'] + '\\n' }}"
    "{% for part in message['content'] %}{{ '<start_of_image>' if part['type'] == 'image' else part['text'] }}"
    "{% endfor %}{{ '<end_of_turn>\\n' }}{% endfor %}{{ '<start_of_turn>model\\n' }}"
)


def build(folder):
    markers = (*TURN_MARKERS, "<start_of_image>", "<end_of_image>", "<unused0>", "\n\n\n\n")
    ids = gemma_tokenizer(folder, markers, "google-gemma-2-2b-it", size=1000)
    _add_image_token(folder)
    rope = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    text = {"num_hidden_layers": 6, "intermediate_size": 256, "query_pre_attn_scalar": 128, "rope_parameters": rope}
    tower = {"hidden_size": 128, "intermediate_size": 320, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = Gemma3Config(
        text_config=GEMMA_SHAPE | text | {"num_attention_heads": 2, "num_key_value_heads": 1},
        vision_config=tower | {"image_size": 112, "patch_size": 14, "vision_use_head": False},
        mm_tokens_per_image=16,
        boi_token_index=ids["<start_of_image>"],
        eoi_token_index=ids["<end_of_image>"],
        image_token_index=1000,
    )
    save_gemma(Gemma3ForConditionalGeneration(config), folder, [ids["<eos>"], ids["<end_of_turn>"]])
    # The converter knows only the published names, which have one module more than a new model's.
    stored = load_file(folder / "model.safetensors")
    tensors = {re.sub(r"tower\.(vision_model\.)?", "tower.vision_model.", name): stored[name] for name in stored}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    shared = {"processor_class": "Gemma3Processor", "image_seq_length": 16}
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 112, "width": 112}, "resample": 2}
    write_json(folder / "preprocessor_config.json", shared | images | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    write_json(folder / "processor_config.json", shared)
    (folder / "chat_template.jinja").write_text(_TEMPLATE)


def _add_image_token(folder):
    token, path = AddedToken(_NAMED["image_token"], special=True, normalized=False), folder / "tokenizer_config.json"
    tokenizer, config = AutoTokenizer.from_pretrained(folder), json.loads(path.read_text())
    tokenizer.add_tokens([token])
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    config["added_tokens_decoder"]["1000"] = token.__getstate__()
    write_json(path, config | {"extra_special_tokens": _NAMED})
