"""A file's tokenizer, chat templates and stop tokens, in the form that a checkpoint has them."""

from gguf_core.tokenizer.stops import stop_token_ids
from gguf_core.tokenizer.writing import chat_templates, check_tokenizer, write_tokenizer

__all__ = ["chat_templates", "check_tokenizer", "stop_token_ids", "write_tokenizer"]
