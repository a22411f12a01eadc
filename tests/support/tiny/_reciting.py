"""A Qwen3.5, dense or with experts, whose trunk and MTP layer have learnt one sequence together.

The sequence has six distinct tokens, so the last token says next to nothing: a right draft needs the trunk's state.
"""

import random

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, GenerationConfig, Qwen3_5MoeTextConfig, Qwen3_5TextConfig

from tests.support.tiny.qwen35 import DraftLayer, prepare

SEQUENCE = random.Random(0).choices(range(64, 70), k=128)
_SHAPE = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
_EXPERTS = {
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}


def build(folder, experts=False):
    """The dense model has a tied head, and the other a head of its own."""
    stops, settings = prepare(folder)
    del settings["intermediate_size"]
    if experts:
        config = Qwen3_5MoeTextConfig(**settings | _SHAPE | _EXPERTS)
    else:
        config = Qwen3_5TextConfig(**settings | _SHAPE, intermediate_size=256, tie_word_embeddings=True)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        model.mtp = _untrained_draft_layer(model)
    teach(model)
    model.generation_config = GenerationConfig(eos_token_id=stops)
    model.bfloat16().save_pretrained(folder)


@torch.no_grad()
def _untrained_draft_layer(model):
    layer = DraftLayer(model)
    for parameter in layer.parameters():
        parameter.normal_(0, 0.02)
    # These scale by one plus their weight. With random signs, neither can stand in for the other.
    for norm in (layer.pre_fc_norm_embedding, layer.pre_fc_norm_hidden):
        norm.weight.copy_(torch.randint_like(norm.weight, 2) * -2)
    return layer


def teach(model):
    ids = torch.tensor(SEQUENCE)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(200):
        states = model.model(ids[None, :-1], use_cache=False).last_hidden_state
        drafted = _draft_states(model, states[:, :-1], ids[None, 1:-1])
        losses = [cross_entropy(model.lm_head(x[0]), ids[ahead:]) for ahead, x in ((1, states), (2, drafted))]
        if max(losses) < 0.02:
            return
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
    raise RuntimeError(f"The model did not learn its sequence: the losses are {losses}")


def _draft_states(model, states, next_ids):
    """Wired as in llama.cpp's graph: the next token's embedding first, then the trunk's state after its final norm."""
    layer, length = model.mtp, next_ids.shape[1]
    inputs = [layer.pre_fc_norm_embedding(model.model.embed_tokens(next_ids)), layer.pre_fc_norm_hidden(states)]
    x = layer.fc(torch.cat(inputs, dim=-1))
    rotation = model.model.rotary_emb(x, torch.arange(length).expand(3, 1, -1))
    causal = torch.full((1, 1, length, length), -torch.inf).triu(1)
    return layer.norm(layer.layers[0](x, position_embeddings=rotation, attention_mask=causal))
