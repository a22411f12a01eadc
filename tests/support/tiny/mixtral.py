"""Mixtral, with four experts and the SentencePiece vocabulary of Mistral's third version."""

from transformers import MixtralConfig, MixtralForCausalLM

from tests.support.building import save_random
from tests.support.tiny._pieces import sentence_pieces
from tests.support.tiny._small import EXPERT_WIDTH, SMALL, rope

_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{% if message.role == 'user' %}"
    "{{ '[INST] ' + message.content + '[/INST]' }}{% else %}{{ ' ' + message.content + eos_token }}"
    "{% endif %}{% endfor %}"
)


def build(folder, **overrides):
    ids = sentence_pieces(folder, ("[INST]", "[/INST]"), spaces_after_markers=False, eos_token="</s>")
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    settings = SMALL | rope(1e6) | {"intermediate_size": EXPERT_WIDTH, "num_local_experts": 4, "head_dim": 64}
    save_random(MixtralForCausalLM(MixtralConfig(**settings | overrides)), folder, [ids["</s>"]])
