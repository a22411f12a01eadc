"""Llama 4 with its tower, whose tiles are 56 pixels wide."""

from transformers import Llama4Config, Llama4ForConditionalGeneration

from tests.support.building import save_random
from tests.support.tiny._small import rope
from tests.support.tiny.llama4 import SETTINGS, llama4_tokenizer
from tests.support.vocabularies import write_json

_MARKERS = ("image", "image_start", "image_end", "patch", "tile_x_separator", "tile_y_separator")
# The converter numbers the adapter's layers as blocks, and so needs three.
_TOWER = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 3, "num_attention_heads": 2}
_ADAPTER = dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 192)
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|header_start|>{{ message['role'] }}<|header_end|>"
    "{% for part in message['content'] %}{{ '<|image|>' if part['type'] == 'image' else part['text'] }}{% endfor %}"
    "<|eot|>{% endfor %}<|header_start|>assistant<|header_end|>"
)


def build(folder):
    ids, stops = llama4_tokenizer(folder, *_MARKERS)
    config = Llama4Config(
        text_config=SETTINGS | rope(5e5),
        vision_config=_TOWER | _ADAPTER | rope(1e4) | {"image_size": 56, "patch_size": 14},
        boi_token_index=ids["<|image_start|>"],
        eoi_token_index=ids["<|image_end|>"],
        image_token_index=ids["<|patch|>"],
    )
    save_random(Llama4ForConditionalGeneration(config), folder, stops)
    images = {"image_processor_type": "Llama4ImageProcessor", "size": {"height": 56, "width": 56}}
    images |= {"processor_class": "Llama4Processor", "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    write_json(folder / "preprocessor_config.json", images)
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
