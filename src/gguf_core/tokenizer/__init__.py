"""A file's tokenizer, chat templates and stop tokens, in the form that a checkpoint has them."""

from gguf_core.tokenizer.stops import stop_token_ids
from gguf_core.tokenizer.writing import chat_templates, write_tokenizer

__all__ = ["chat_templates", "stop_token_ids", "write_tokenizer"]
