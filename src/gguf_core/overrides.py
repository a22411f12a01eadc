"""The user's changes to the config that a file describes."""

from dataclasses import dataclass, field

from gguf_core.table import Config

# A text-only model has one axis of positions. vLLM removes these keys for the target but not for its drafter.
_MULTIMODAL_ROPE_KEYS = ("mrope_section", "mrope_interleaved")


@dataclass(frozen=True)
class Overrides:
    config: Config | None = None
    """The config.json under --hf-config-path."""
    generation_config: Config | None = None
    """The generation_config.json beside it."""
    text_config: Config = field(default_factory=dict)
    """The `text_config` of --hf-overrides. vLLM applies the other keys itself."""

    def apply(self, own: Config) -> Config:
        """The config to serve, given the file's own. Published configs wrap the text model that the file holds."""
        config = self.config or own
        if "text_config" in config and "text_config" not in own:
            config = {"dtype": own["dtype"]} | config["text_config"]
            config |= {key: own[key] for key in ("architectures", "model_type")}
        config = _merged(config, self.text_config)
        for name in ("rope_parameters", "rope_scaling"):
            if rope := config.get(name):
                config[name] = {key: value for key, value in rope.items() if key not in _MULTIMODAL_ROPE_KEYS}
        # Only the file knows whether it has a head of its own.
        return config | {"tie_word_embeddings": own["tie_word_embeddings"]}

    def apply_to_tower(self, config: Config) -> Config:
        """The user's `vision_config` counts where a projector has brought one."""
        tower = (self.config or {}).get("vision_config")
        return _merged(config, {"vision_config": tower}) if tower and "vision_config" in config else config


def _merged(config: Config, changes: Config) -> Config:
    """Nested dictionaries are updated key by key, as vLLM does below `text_config`."""
    merged = dict(config)
    for key, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(config.get(key), dict)
        merged[key] = _merged(config[key], value) if is_nested else value
    return merged
