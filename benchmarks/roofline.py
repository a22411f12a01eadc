"""What a model would reach if moving its bytes, or multiplying, were all that took time."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from gguf_core.families import find_family
from gguf_core.files import ModelFiles
from gguf_core.memory import cache_bytes
from gguf_core.plan import plan_model


@dataclass(frozen=True)
class Device:
    name: str
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls) -> "Device":
        """The rates of a large copy and of a large bf16 matmul."""
        import torch

        on_gpu = torch.cuda.is_available()
        device, size = ("cuda", 8192) if on_gpu else ("cpu", 512)

        def seconds(work: Callable[[], object]) -> float:
            times = []
            for _ in range(4):
                start = time.perf_counter()
                for _ in range(10):
                    work()
                if on_gpu:
                    torch.cuda.synchronize()
                times.append((time.perf_counter() - start) / 10)
            return min(times)

        source, target = torch.zeros(2, size << 14, device=device)
        matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16)
        return cls(
            torch.cuda.get_device_name() if on_gpu else "CPU",
            2 * source.nbytes / seconds(lambda: target.copy_(source)),
            2 * size**3 / seconds(lambda: matrix @ matrix.T),
        )


def free_bytes() -> int:
    """Of the memory that an engine would use."""
    import psutil
    import torch

    return torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else psutil.virtual_memory().available


class Workload:
    """The bytes and the arithmetic of one file's forward pass."""

    def __init__(self, model: ModelFiles) -> None:
        plan = plan_model(model)
        config = self._config = plan.config
        self.state_bytes: int = find_family(model).state_bytes(config)
        used = config.get("num_experts_per_tok") or config.get("top_k_experts", 0)
        self._expert_share = used / plan.experts[0].entry.shape[0] if plan.experts else 0.0
        self._shared_bytes = self._expert_bytes = self._layer_flops = self._head_flops = 0.0
        head = "embed_tokens.weight" if config["tie_word_embeddings"] else "lm_head.weight"
        for name, weight in plan.weights.items():
            values = math.prod(weight.entry.shape)
            nbytes = values / weight.source.type.block_values * weight.source.type.block_bytes
            if ".experts." in name:
                self._expert_bytes += nbytes
                self._layer_flops += 2 * values * self._expert_share
            elif name.endswith(head):
                self._shared_bytes += nbytes
                self._head_flops += 2 * values
            elif "embed_tokens" not in name:
                self._shared_bytes += nbytes
                self._layer_flops += 2 * values

    def cache_bytes(self, tokens: int) -> int:
        return cache_bytes(self._config, tokens)

    def weight_bytes(self, users: int) -> float:
        """That one step reads, where each token picks its experts at random."""
        return self._shared_bytes + (1 - (1 - self._expert_share) ** users) * self._expert_bytes

    def decode_rate(self, device: Device, users: int, context: int) -> float:
        """Tokens a second over all users."""
        per_user = 2 * self.state_bytes + self.cache_bytes(context)
        nbytes = self.weight_bytes(users) + users * per_user
        flops = users * (self._layer_flops + self._head_flops)
        return users / max(nbytes / device.bytes_per_second, flops / device.flops)

    def prefill_rate(self, device: Device) -> float:
        """Tokens a second, counting the layers' matmuls but not attention."""
        return device.flops / self._layer_flops
