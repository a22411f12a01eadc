"""Qwen's models with a tower. The settings of their processors are the published ones."""

import transformers
from safetensors.torch import load_file, save_file

from tests.support.building import SHAPE, save_random
from tests.support.tiny.qwen35 import add_draft_layer, prepare
from tests.support.vocabularies import qwen, write_json

_TOWER = {"depth": 2, "num_heads": 2, "hidden_size": 128, "intermediate_size": 320, "out_hidden_size": 256}
_TOWER3 = _TOWER | {"num_position_embeddings": 64, "deepstack_visual_indexes": []}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}


def build(folder, network):
    if network.startswith("Qwen3_5"):
        stops, text = prepare(folder)
        text |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
        if "Moe" in network:
            del text["intermediate_size"]
            text |= _EXPERTS | {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
        tower = _TOWER3
    else:
        _, stops = qwen(folder, "qwen2", "Qwen3.5-4B")  # the one published template in reach that takes images
        text, tower = _qwen3(network) if network.startswith("Qwen3") else _qwen2(network)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    markers = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    ids = {f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{word}|>") for key, word in markers.items()}
    tied = {"tie_word_embeddings": network in ("Qwen2VL", "Qwen3VL", "Qwen3_5")}
    text |= tied | {"bos_token_id": None, "eos_token_id": stops[0]}
    config = getattr(transformers, f"{network}Config")(text_config=text, vision_config=dict(tower), **ids, **tied)
    model = getattr(transformers, f"{network}ForConditionalGeneration")(config)
    save_random(model, folder, stops)
    if network.startswith("Qwen3_5"):
        text_class = getattr(transformers, f"{network}ForCausalLM")
        add_draft_layer(text_class(config.text_config), folder)
    if network == "Qwen3VLMoe":  # as published, and as the converter expects
        stored = load_file(folder / "model.safetensors")
        stored |= {name: values.mT.contiguous() for name, values in stored.items() if ".experts." in name}
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
    _write_processor(folder, network)


def _qwen2(network):
    text = SHAPE | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}}
    if network == "Qwen2VL":
        # The converter knows the merger's `mlp.2` only if there is a block 2.
        return text, {"depth": 3, "num_heads": 2, "embed_dim": 128, "hidden_size": 256, "mlp_ratio": 3}
    return text, _TOWER | {"depth": 4, "fullatt_block_indexes": [1, 3], "tokens_per_second": 2}


def _qwen3(network):
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    text = SHAPE | {"num_hidden_layers": 3, "intermediate_size": 256, "head_dim": 128, "rope_parameters": rope}
    if "Moe" in network:
        # transformers transposes the experts back only if their shape shows that it must.
        text |= _EXPERTS | {"moe_intermediate_size": 192, "norm_topk_prob": True}
    return text, _TOWER3 | {"depth": 4, "deepstack_visual_indexes": [1, 2]}


def _write_processor(folder, network):
    if network.startswith("Qwen2"):
        mean, std = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
        shared = {"patch_size": 14, "processor_class": f"{network}Processor"}
        images = {"min_pixels": 3136, "max_pixels": 12845056}
        videos = images | {"video_processor_type": "Qwen2VLVideoProcessor"}
    else:
        mean = std = [0.5] * 3
        shared = {"patch_size": 16, "processor_class": "Qwen3VLProcessor"}
        images = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}}
        videos = {"size": {"shortest_edge": 4096, "longest_edge": 25165824}}
        videos["video_processor_type"] = "Qwen3VLVideoProcessor"
    shared |= {"temporal_patch_size": 2, "merge_size": 2, "image_mean": mean, "image_std": std}
    write_json(folder / "preprocessor_config.json", shared | images | {"image_processor_type": "Qwen2VLImageProcessor"})
    write_json(folder / "video_preprocessor_config.json", shared | videos)
