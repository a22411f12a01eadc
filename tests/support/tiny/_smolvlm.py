"""SmolVLM, with up to three tiles a side."""

from transformers import Idefics3Config, Idefics3ForConditionalGeneration

from tests.support.building import SHAPE, save_random
from tests.support.vocabularies import byte_level, write_json

_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message['role'] }}:{% for part in message['content'] %}"
    "{{ '<image>' if part['type'] == 'image' else part['text'] }}{% endfor %}<end_of_utterance>{% endfor %}Assistant:"
)


def build(folder):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    markers = ["<|im_start|>", "<global-img>", *tiles, "<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    template = "HuggingFaceTB-SmolLM3-3B"
    ids = byte_level(folder, "gpt-2", markers, template=template, size=960, eos_token="<end_of_utterance>")
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    text = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "bos_token_id": None, "eos_token_id": None}
    tower = {"hidden_size": 128, "intermediate_size": 320, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = Idefics3Config(
        text_config=SHAPE | text,
        vision_config=tower | {"image_size": 64, "patch_size": 16},
        image_token_id=ids["<image>"],
        pad_token_id=None,
        scale_factor=2,
    )
    save_random(Idefics3ForConditionalGeneration(config), folder, [ids["<end_of_utterance>"]])
    images = {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 192},
        "max_image_size": {"longest_edge": 64},
        "resample": 1,
    }
    write_json(folder / "preprocessor_config.json", images | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    write_json(folder / "processor_config.json", {"processor_class": "Idefics3Processor", "image_seq_len": 4})
