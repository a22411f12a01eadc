"""Which of vLLM's arguments name a GGUF. This runs for every model, so it imports little."""

import dataclasses
import sys

from vllm import envs
from vllm.engine.arg_utils import EngineArgs

from gguf_core.errors import refusal
from gguf_core.references import CHECKPOINT_FILES, HubOptions, is_gguf_reference

_OTHER_PLUGIN = "vllm_gguf_plugin"


def hub_options(args: EngineArgs) -> HubOptions:
    return HubOptions(args.revision, args.hf_token, args.download_dir)


def names_gguf_model(args: EngineArgs) -> bool:
    if _OTHER_PLUGIN in sys.modules:
        # If its wrapper runs before ours, it has moved the reference to `model_weights`.
        for reference in filter(None, (args.model_weights, args.model)):
            if _is_ours(args, reference):
                cause = "vllm-gguf-plugin is loaded too, and it registers the same format"
                remedy = "Run `pip uninstall vllm-gguf-plugin`, or set VLLM_PLUGINS to a list without `gguf`"
                raise refusal(reference, cause, remedy)
        return False
    return _is_ours(args, args.model)


def _is_ours(args: EngineArgs, reference: str) -> bool:
    is_asked_for = "gguf" in (args.load_format, args.quantization)
    # With either variable, `org/repo` need not mean the Hub, so it is not asked.
    is_elsewhere = bool(envs.VLLM_USE_MODELSCOPE or envs.VLLM_MODEL_REDIRECT_PATH)
    hub = dataclasses.replace(hub_options(args), offline=is_elsewhere)
    return is_gguf_reference(reference, hub, unless=None if is_asked_for else CHECKPOINT_FILES)
