"""The tokens that end a turn. A checkpoint lists them all, and its GGUF names only one."""

from gguf_core.header import Header
from gguf_core.tokenizer.vocabulary import TokenType, Vocabulary

TURN_ENDS = frozenset(
    {
        "<|im_end|>",
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|eot|>",
        "<|eom|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
        "<|calls|>",
        "<|flush|>",
        "<end_of_turn>",
        "<end_of_utterance>",
        "<turn|>",
        "<|tool_response>",
        "<｜end▁of▁sentence｜>",
    }
)
# In other vocabularies these are plain text: to Qwen and Gemma, </s> closes an HTML tag.
_ENDS_IF_CONTROL = frozenset({"</s>", "<eos>", "<EOT>", "▁<EOT>", "[EOT]", "[EOS]", "[e~["})
# Beside one of these, <|end|> closes only one of a turn's several messages.
_ENDS_OF_SEVERAL_MESSAGES = frozenset({"<|return|>", "<|flush|>"})


def stop_token_ids(header: Header) -> list[int]:
    """Every id that ends a turn, the file's own EOS first. Works also where the tokenizer is one that we refuse."""
    vocabulary = Vocabulary(header)
    if "tokens" not in vocabulary:
        return []
    types, candidates = vocabulary.types, TURN_ENDS | _ENDS_IF_CONTROL
    spelled = {
        token: index
        for index, token in enumerate(vocabulary.tokens)
        if token in candidates and (token in TURN_ENDS or types[index] == TokenType.CONTROL)
    }
    if spelled.keys() & _ENDS_OF_SEVERAL_MESSAGES:
        spelled.pop("<|end|>", None)
    named = map(vocabulary.token_id, ("eos", "eot", "eom"))
    return [index for index in dict.fromkeys([*named, *spelled.values()]) if index is not None]
