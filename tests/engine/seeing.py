"""What a server and transformers say after the same pictures."""

import base64
import io
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from gguf_core.engine.names import canonical
from gguf_core.engine.reading import checkpoint_tensors
from gguf_core.extensions import Addition
from gguf_core.files import open_model
from gguf_core.plan import plan_model
from gguf_core.snapshot import build_snapshot
from gguf_vision.extension import Vision
from tests.engine.references import with_stacked_experts
from tests.support import dense_twin
from tests.support.seeing import question

TEXT = "What is this?"
REPLY_TOKENS, KEPT_TOKENS = 8, 64


class Reply(NamedTuple):
    prompt: list[int]
    ids: list[int]
    likeliest: torch.Tensor
    """[steps, KEPT_TOKENS], as is `logprobs`."""
    logprobs: torch.Tensor


def ask(server, files=(), frames=(), **extra):
    """`files` are images, and `frames` the JPEG files of one video."""
    chat = question(TEXT, *files)
    if frames:
        url = "data:video/jpeg;base64," + ",".join(base64.b64encode(frame).decode() for frame in frames)
        chat[0]["content"].insert(0, {"type": "video_url", "video_url": {"url": url}})
    extra |= {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
    reply = server.chat(chat, max_tokens=REPLY_TOKENS, logprobs=True, top_logprobs=KEPT_TOKENS, extra_body=extra)
    (choice,) = reply.choices
    steps = [step.top_logprobs for step in choice.logprobs.content]
    likeliest = torch.tensor([[int(top.token.removeprefix("token_id:")) for top in step] for step in steps])
    logprobs = torch.tensor([[top.logprob for top in step] for step in steps])
    return Reply(reply.prompt_token_ids, choice.token_ids, likeliest, logprobs)


def as_shown(file):
    """An image as a viewer shows it: upright, and on white."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


class Reference:
    """transformers on the CPU. With `causal`, an image's tokens do not see later ones, as in vLLM on a CPU."""

    def __init__(self, folder, load, causal):
        self.processor, self.causal = AutoProcessor.from_pretrained(folder), causal
        self.models = {dtype: load(dtype).eval() for dtype in (torch.float32, torch.bfloat16)}

    @classmethod
    def of_checkpoint(cls, folder, causal):
        def load(dtype):
            return AutoModelForImageTextToText.from_pretrained(
                folder, dtype=dtype, attn_implementation="eager", use_kernels=False
            )

        return cls(folder, load, causal)

    @classmethod
    def of_twin(cls, text, projector, cache, causal):
        """The weights that the `gguf` package dequantizes from the model's file, and the projector's."""
        model, addition = open_model(dense_twin(text)), Addition(Vision(), open_model(projector))
        folder = build_snapshot(model, cache, additions={"vision": addition})
        weights = [*plan_model(model).weights.values(), *Vision().weights(model, addition.files).values()]
        tensors = {_plain(name): values for weight in weights for name, values in checkpoint_tensors(weight)}
        tensors = with_stacked_experts(tensors)
        tensors.setdefault("lm_head.weight", tensors["embed_tokens.weight"])

        def load(dtype):
            config = AutoConfig.from_pretrained(folder)
            del config.quantization_config
            twin = AutoModelForImageTextToText.from_config(config, dtype=dtype, attn_implementation="eager")
            twin.load_state_dict({name: tensors[_plain(name)] for name in twin.state_dict()})
            return twin

        return cls(folder, load, causal)

    @torch.no_grad()
    def logprobs(self, reply, files=(), frames=(), dtype=torch.float32, **settings):
        """Of the reply's likeliest tokens. The prompt is built anew, and must be the server's."""
        parts = [*[{"type": "video"}] * bool(frames), *[{"type": "image"}] * len(files), {"type": "text", "text": TEXT}]
        chat = [{"role": "user", "content": parts}]
        text = self.processor.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        if files:
            settings["images"] = [list(map(as_shown, files))]
        if frames:
            timing = {"total_num_frames": len(frames), "fps": 1, "frames_indices": list(range(len(frames)))}
            video = np.stack(list(map(as_shown, frames)))
            settings |= {"videos": [video], "video_metadata": [timing], "do_sample_frames": False}
        inputs = self.processor(text=[text], **settings, add_special_tokens=False, return_tensors="pt")
        inputs = {key: value for key, value in inputs.items() if torch.is_tensor(value) and not key.startswith("num_")}
        assert inputs["input_ids"][0].tolist() == reply.prompt
        del inputs["attention_mask"]
        inputs["input_ids"] = torch.tensor([reply.prompt + reply.ids[:-1]])
        model = self.models[dtype]
        for key in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[key] = torch.nn.functional.pad(inputs[key], (0, len(reply.ids) - 1))
            if self.causal and model.config.model_type.startswith("gemma"):
                inputs[key].zero_()
        inputs |= {key: value.to(dtype) for key, value in inputs.items() if key.startswith("pixel_values")}
        logits = model(**inputs, use_cache=False).logits[0, len(reply.prompt) - 1 :]
        return logits.float().log_softmax(-1).gather(1, reply.likeliest)


def _plain(name):
    return canonical(name).replace("tower.vision_model.", "tower.")
