"""The model loader: packed layers fill themselves, and the rest goes through the model's own code."""

import copy
import dataclasses
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.logger import init_logger
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import device_loading_context
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.platforms import current_platform

import gguf_kernels
from gguf_core.engine.filling import fill_layers
from gguf_core.engine.fusing import fuse_blocks
from gguf_core.engine.lora import load_adapter
from gguf_core.engine.names import canonical
from gguf_core.engine.packed import KernelUses, PackedMethod, config_mismatch
from gguf_core.engine.patches import claim_adapters, embeddings_built_with, keep_prompts_unsplit, mend_older_runner
from gguf_core.engine.reading import checkpoint_tensors
from gguf_core.engine.sparing import spare_the_card
from gguf_core.engine.stages import absent_prefixes
from gguf_core.engine.workers import require_same_files
from gguf_core.errors import refusal
from gguf_core.plan import Weight
from gguf_core.snapshot import FORMAT_NAME, snapshot_files, snapshot_plan

logger = init_logger(f"vllm.{__name__}")

PackedLayer = tuple[torch.nn.Module, PackedMethod]


class GGUFLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        """The files are on this machine by the time that there is a snapshot."""

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        if model_config.quantization == FORMAT_NAME:
            if model_config.runner_type != "draft":  # which only some ranks load
                require_same_files(model_config.hf_config.quantization_config)
            if vllm_config.lora_config:
                claim_adapters(load_adapter)
            keep_prompts_unsplit(vllm_config)
            mend_older_runner(vllm_config)
            return super().load_model(vllm_config, model_config, prefix)
        # A drafter inherits its target's loader and quantization, also when it is an ordinary checkpoint.
        stock, vllm_config = self._stock_config(), copy.copy(vllm_config)
        vllm_config.quant_config = vllm_config.get_quantization_config(model_config, stock)
        return DefaultModelLoader(stock).load_model(vllm_config, model_config, prefix)

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        tables_config, source = vllm_config.quant_config, model_config.hf_config.quantization_config
        if source != tables_config.source:  # a drafter with a file of its own, built under its target's config
            tables_config = tables_config.from_config(source)
        if _is_added_drafter(model_config):
            tables_config = tables_config.borrowing(embedding=_lends_embedding())
        with embeddings_built_with(tables_config):
            model = super().create_model(vllm_config, model_config, prefix)
        fuse_blocks(model, vllm_config)
        return model

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        load_planned(model, _planned_weights(model_config))

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        """For `reload_weights`, as after a sleep of level 2. The packed layers are filled at once, in place."""
        if model_config.quantization != FORMAT_NAME:
            return DefaultModelLoader(self._stock_config()).get_all_weights(model_config, model)
        weights, layers = _planned_weights(model_config), _packed_layers(model)
        if model_config.model != model_config.hf_config.name_or_path:
            other, model_config.model = model_config.model, model_config.hf_config.name_or_path
            raise refusal(other, "a GGUF model can reload only its own file", "Start a new engine for other weights")
        snapshot_files(model_config.hf_config.quantization_config)  # refuses a file that was replaced since the start
        filled = {id(parameter) for parameter in fill_layers(layers)}
        refilled = [
            (layer, name, parameter.data)
            for layer, _ in layers
            for name, parameter in layer.named_parameters(recurse=False)
            if id(parameter) in filled
        ]
        return _reloaded(_dense_tensors(model, _dense_weights(model, weights, layers)), refilled)

    def _stock_config(self) -> Any:
        return dataclasses.replace(self.load_config, load_format="auto", model_loader_extra_config={})


def _reloaded(
    dense: Iterable[tuple[str, torch.Tensor]], refilled: Iterable[tuple[torch.nn.Module, str, torch.Tensor]]
) -> Iterator[tuple[str, torch.Tensor]]:
    """By now vLLM has put a placeholder for each parameter, and would wipe a layer whose bias alone was loaded."""
    yield from dense
    for layer, name, data in refilled:
        placeholder = getattr(layer, name)
        getattr(placeholder, "weight_loader", default_weight_loader)(placeholder, data)


def _planned_weights(model_config: Any) -> list[Weight]:
    plan = snapshot_plan(model_config.hf_config.quantization_config)
    if not _is_added_drafter(model_config):
        return list(plan.weights.values())
    embedding = [] if _lends_embedding() else [plan.weights["model.embed_tokens.weight"]]
    return [*plan.draft_weights.values(), *embedding]


def _is_added_drafter(model_config: Any) -> bool:
    """Whether this is the drafter that an extension adds to a model, and not a draft model with a file of its own."""
    plan = snapshot_plan(model_config.hf_config.quantization_config)
    return model_config.runner_type == "draft" and bool(plan.draft_weights)


def _lends_embedding() -> bool:
    """In a pipeline, the drafter is on the last rank and the embedding on the first."""
    return get_pp_group().world_size == 1


def load_planned(model: Any, weights: list[Weight]) -> None:
    """Load `weights`, check that they fill every parameter, and compile the kernels."""
    layers = _packed_layers(model)
    filled = {id(parameter) for parameter in fill_layers(layers)}

    dense = _dense_weights(model, weights, layers)
    if widened := [w.entry.gguf for w in dense if not w.source.type.is_float]:
        logger.info("Dequantizing %d tensors that vLLM needs dense: %s", len(widened), widened[:3])
    loaded = model.load_weights(_dense_tensors(model, dense))

    parameters = dict(model.named_parameters(remove_duplicate=False))
    filled |= {id(parameters[name]) for name in loaded if name in parameters}
    if empty := [name for name, parameter in parameters.items() if id(parameter) not in filled]:
        more = f" and {len(empty) - 1} more" if len(empty) > 1 else ""
        raise config_mismatch(weights[0], f"no tensor fills the parameter {empty[0]!r}{more}")

    _compile_kernels(layers)
    spare_the_card(layers)


def _packed_layers(model: torch.nn.Module) -> list[PackedLayer]:
    methods = ((layer, vars(layer).get("quant_method")) for layer in model.modules())  # LoRA's wrappers forward it
    return [(layer, method) for layer, method in methods if isinstance(method, PackedMethod)]


def _dense_weights(model: torch.nn.Module, weights: Iterable[Weight], layers: Iterable[PackedLayer]) -> list[Weight]:
    packed = {weight.entry.checkpoint for _, method in layers for weight in method.weights}
    absent = absent_prefixes(model)
    held = (weight for weight in weights if not canonical(weight.entry.checkpoint).startswith(absent))
    return [weight for weight in held if weight.entry.checkpoint not in packed]


def _compile_kernels(layers: Iterable[PackedLayer]) -> None:
    """An offloaded layer that is copied in for each step is copied in for this too, one at a time."""
    device, resident, start = torch.device(current_platform.device_type), [], time.perf_counter()
    for layer, method in layers:
        if all(parameter.device.type == device.type for parameter in layer.parameters()):
            resident.append((layer, method))
        else:
            with device_loading_context(layer, device):
                _warm_up([(layer, method)])
    _warm_up(resident)
    logger.info("The GGUF kernels were ready in %.1f s", time.perf_counter() - start)


def _warm_up(layers: Iterable[PackedLayer]) -> None:
    uses = KernelUses()
    for layer, method in layers:
        method.declare_kernels(layer, uses)
    gguf_kernels.warm_up(**vars(uses))


def _dense_tensors(model: torch.nn.Module, weights: Iterable[Weight]) -> Iterator[tuple[str, torch.Tensor]]:
    held = {canonical(name): tensor for name, tensor in (*model.named_buffers(), *model.named_parameters())}
    for weight in weights:
        for name, values in checkpoint_tensors(weight):
            target = held.get(canonical(name).removeprefix("mtp."))
            # vLLM warns of each tensor that it has to narrow, and every norm in a GGUF is F32.
            if target is not None and target.shape == values.shape:
                values = values.to(target.dtype)
            yield name, values
