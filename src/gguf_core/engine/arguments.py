"""Turn engine arguments that name a GGUF file into arguments that name its snapshot."""

import dataclasses
import os
from pathlib import Path

from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import configure_logging_if_needed, init_logger
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

import gguf_core.engine.quantization  # noqa: F401  (registers the format)
from gguf_core.engine.claiming import hub_options
from gguf_core.engine.cpu_faults import avoid_cpu_faults
from gguf_core.engine.drafting import point_at_drafter, read_request, wants_sidecar
from gguf_core.engine.features import settle_features
from gguf_core.engine.fitting import capture_prompts, fit_limits
from gguf_core.errors import refusal
from gguf_core.extensions import choose_additions
from gguf_core.families import find_family
from gguf_core.files import ModelFiles
from gguf_core.memory import dense_bytes
from gguf_core.overrides import Overrides
from gguf_core.plan import plan_model
from gguf_core.projector import OPTION, choose_projector
from gguf_core.references import TOKENIZER_FILES, Role, Source, find_model, is_gguf_reference
from gguf_core.references.syntax import Reference
from gguf_core.snapshot import FORMAT_NAME, audit, build_snapshot
from gguf_core.tokenizer import chat_templates

logger = init_logger(f"vllm.{__name__}")  # vLLM prints only its own loggers


def point_at_snapshot(args: EngineArgs) -> None:
    configure_logging_if_needed(args.create_logging_config())
    _check_flags(args)
    (model, projector), cache_root = fetch_model(args), Path(envs.VLLM_CACHE_ROOT)
    _mention_neighbours(args, model.path.parent)
    tokenizer_hub = dataclasses.replace(hub_options(args), revision=args.tokenizer_revision or args.revision)
    if args.tokenizer and is_gguf_reference(args.tokenizer, tokenizer_hub, unless=TOKENIZER_FILES):
        tokenizer_model = find_model(args.tokenizer, tokenizer_hub).download()
        is_own = tokenizer_model.digest == model.digest
        args.tokenizer = None if is_own else str(build_snapshot(tokenizer_model, cache_root))
    with_tokenizer = not (args.tokenizer or args.skip_tokenizer_init)
    request = dataclasses.replace(read_request(args), projector=projector)
    additions = choose_additions(model, request)
    drafters = point_at_drafter(args, model, request, additions, cache_root)
    folder = build_snapshot(model, cache_root, _take_overrides(args), with_tokenizer, additions)
    logger.info("Serving %s from the snapshot %s", model.path, folder)
    _mention_chat(args, model)
    weight_bytes = sum(tensor.nbytes for files in (model, *drafters) for tensor in files.tensors.values())
    weight_bytes += dense_bytes(projector) if projector else 0
    plan = plan_model(model)
    state_bytes = find_family(model).state_bytes(plan.config)
    settle_features(args, model, plan)
    avoid_cpu_faults(args, model, plan, is_recurrent=state_bytes > 0)
    fit_limits(args, weight_bytes, state_bytes)
    if "kv_lora_rank" not in plan.config:  # latent attention's buffers would grow with the graphs, by gigabytes
        capture_prompts(args, weight_bytes)

    args.served_model_name = args.served_model_name or str(args.model)
    # Drafters and the Rust front end take the folder from `model_weights`.
    args.model = args.model_weights = str(folder)
    if args.load_format == "auto":
        args.load_format = FORMAT_NAME


def fetch_model(args: EngineArgs) -> tuple[ModelFiles, ModelFiles | None]:
    """The model and its projector, on this machine."""
    source = find_model(args.model, hub_options(args))
    if not source.is_local:  # a refusal should not cost a download
        audit(source.model, with_tokenizer=not (args.tokenizer or args.skip_tokenizer_init))
    projector = _take_projector(args, source)
    model = source.download(projector, sidecar=wants_sidecar(args))
    if repo := Reference.parse(args.model).repo:
        # vLLM would look for this revision in the repositories of --tokenizer and --hf-config-path too.
        if args.tokenizer and Reference.parse(args.tokenizer).repo == repo:
            args.tokenizer_revision = args.tokenizer_revision or args.revision
        if args.hf_config_path != repo:
            args.revision = None
    return model, projector.download() if projector else None


def _take_projector(args: EngineArgs, source: Source) -> Source | None:
    """Also empties the loader's options, since vLLM's own loaders refuse ours."""
    options, args.model_loader_extra_config = dict(args.model_loader_extra_config or {}), {}
    reference = options.pop(OPTION, None)
    if options:
        logger.warning("Ignoring %s in --model-loader-extra-config, which takes only %r", list(options), OPTION)
    if args.language_model_only or args.skip_tokenizer_init:  # a processor needs the tokenizer
        return None
    if reference is None:
        return choose_projector(source)
    if not (reference and isinstance(reference, str | os.PathLike)):
        cause = f"{OPTION!r} in --model-loader-extra-config is {reference!r:.60}, not the name of a file"
        raise refusal(args.model, cause, "Name the projector, or add --language-model-only to do without")
    hub = hub_options(args)
    if Reference.parse(reference).repo != Reference.parse(args.model).repo:
        hub = dataclasses.replace(hub, revision=None)
    return choose_projector(source, find_model(reference, hub, Role.PROJECTOR))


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
