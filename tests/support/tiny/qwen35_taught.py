"""A Qwen3.5 that has learnt by heart how to answer one question: with reasoning and a tool call, or plainly."""

import torch
from transformers import AutoTokenizer, GenerationConfig, Qwen3_5ForCausalLM, Qwen3_5TextConfig

from tests.support.tiny.qwen35 import add_draft_layer, prepare

QUESTION = [{"role": "user", "content": "Is it cold in Paris?"}]
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "Look it up", "parameters": _CITY}}]
REASONING = "I should ask for the weather."
PLAIN_ANSWER = "No idea."
_CALL = "<tool_call>\n<function=get_weather>\n<parameter=city>\nParis\n</parameter>\n</function>\n</tool_call>"
_LESSONS = [
    ({"tools": TOOLS, "enable_thinking": True}, f"{REASONING}\n</think>\n\n{_CALL}<|im_end|>"),
    ({"enable_thinking": False}, f"{PLAIN_ANSWER}<|endoftext|> And so on."),
]


def build(folder):
    stops, settings = prepare(folder)
    settings |= {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
    }
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = Qwen3_5ForCausalLM(Qwen3_5TextConfig(**settings))
    teach(model, AutoTokenizer.from_pretrained(folder))
    model.generation_config = GenerationConfig(eos_token_id=stops)
    model.bfloat16().save_pretrained(folder)
    add_draft_layer(model, folder)


def teach(model, tokenizer):
    examples = []
    for options, reply in _LESSONS:
        prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False, **options)
        reply_ids = tokenizer.encode(reply)
        examples.append((torch.tensor([prompt + reply_ids]), torch.tensor([[-100] * len(prompt) + reply_ids])))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(200):
        losses = [model(ids, labels=labels, use_cache=False).loss for ids, labels in examples]
        if max(losses) < 0.01:
            return
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
    raise RuntimeError(f"The model did not learn its replies: the losses are {losses}")
