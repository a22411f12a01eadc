"""Turn engine arguments that name a GGUF file into arguments that name its snapshot."""

from pathlib import Path

from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import configure_logging_if_needed, init_logger
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

import gguf_core.engine.quantization  # noqa: F401  (registers the format)
from gguf_core.engine.fitting import fit_limits
from gguf_core.errors import refusal
from gguf_core.families import find_family
from gguf_core.files import ModelFiles, is_gguf_reference, open_model
from gguf_core.overrides import Overrides
from gguf_core.plan import plan_model
from gguf_core.snapshot import FORMAT_NAME, build_snapshot
from gguf_core.tokenizer import chat_templates

logger = init_logger(f"vllm.{__name__}")  # vLLM prints only its own loggers


def point_at_snapshot(args: EngineArgs) -> None:
    configure_logging_if_needed(args.create_logging_config())
    model, cache_root = open_model(args.model), Path(envs.VLLM_CACHE_ROOT)
    _check_flags(args)
    _mention_neighbours(args, model.path.parent)
    if args.tokenizer and is_gguf_reference(args.tokenizer):
        tokenizer_model = open_model(args.tokenizer)
        is_own = tokenizer_model.digest == model.digest
        args.tokenizer = None if is_own else str(build_snapshot(tokenizer_model, cache_root))
    with_tokenizer = not (args.tokenizer or args.skip_tokenizer_init)
    folder = build_snapshot(model, cache_root, _take_overrides(args), with_tokenizer)
    logger.info("Serving %s from the snapshot %s", model.path, folder)
    _mention_chat(args, model)
    weight_bytes = sum(tensor.nbytes for tensor in model.tensors.values())
    fit_limits(args, weight_bytes, find_family(model).state_bytes(plan_model(model).config))

    args.served_model_name = args.served_model_name or str(args.model)
    # Drafters and the Rust front end take the folder from `model_weights`.
    args.model = args.model_weights = str(folder)
    if args.load_format == "auto":
        args.load_format = FORMAT_NAME


def _check_flags(args: EngineArgs) -> None:
    for flag, value, allowed in (
        ("--load-format", args.load_format, ("auto", "dummy", FORMAT_NAME)),
        ("--quantization", args.quantization, (None, FORMAT_NAME)),
    ):
        if value not in allowed:
            raise refusal(args.model, f"{flag} {value} does not fit a GGUF file", "Leave it out")


def _take_overrides(args: EngineArgs) -> Overrides:
    """Remove from `args` the overrides that go into the snapshot."""
    config = generation_config = text_config = None
    if source := args.hf_config_path:
        config, generation_config = (
            get_hf_file_to_dict(name, source, args.revision) for name in ("config.json", "generation_config.json")
        )
        if not config:
            remedy = "Give --hf-config-path a folder or a Hub repository that has one"
            raise refusal(source, "no config.json was found there", remedy)
        args.hf_config_path = None
    if isinstance(args.hf_overrides, dict):
        args.hf_overrides = dict(args.hf_overrides)
        text_config = args.hf_overrides.pop("text_config", None)
        if args.hf_overrides.pop("quantization_config", None):
            logger.warning("Ignoring quantization_config in --hf-overrides: the file decides it")
    return Overrides(config, generation_config, text_config or {})


def _mention_neighbours(args: EngineArgs, folder: Path) -> None:
    unread = {
        name: flag
        for name, flag, given in (
            ("config.json", "--hf-config-path", args.hf_config_path),
            ("tokenizer_config.json", "--tokenizer", args.tokenizer),
            ("tokenizer.json", "--tokenizer", args.tokenizer),
        )
        if not given and (folder / name).exists()
    }
    if unread:
        flags = " ".join(f"{flag} {folder}" for flag in dict.fromkeys(unread.values()))
        logger.info("Not reading %s beside the model. To do so, add %s", ", ".join(unread), flags)


def _mention_chat(args: EngineArgs, model: ModelFiles) -> None:
    if args.skip_tokenizer_init:
        return
    template = "".join(chat_templates(model).values())
    if args.tokenizer or template:
        owner = args.tokenizer or model.path
        logger.info("Using the chat template of %s, unless --chat-template gives another", owner)
    else:
        logger.info("%s has no chat template. For chat requests, give one with --chat-template", model.path)
    if flags := find_family(model).parser_flags(template):
        logger.info("To have reasoning and tool calls parsed, serve with %s", flags)
