"""Rotary embedding settings, in the form of transformers' `rope_parameters`."""

import math
from collections.abc import Iterator, Sequence

from gguf_core.hyperparameters import Hyperparameters
from gguf_core.table import Config

FREQUENCY_DIVISORS = "rope_freqs.weight"
_YARN_KEYS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


def rope_parameters(model: Hyperparameters) -> Config:
    """The base, and linear or YaRN scaling, from the metadata."""
    theta = model.number("rope.freq_base", 10000.0)
    kind = model.text("rope.scaling.type", "linear")
    factor = model.number("rope.scaling.factor", model.number("rope.scale_linear", 0.0))
    if kind not in ("none", "linear", "yarn"):
        raise model.refusal("rope.scaling.type", f"is {kind!r:.60}, which is not supported")
    if kind == "none" or factor in (0, 1):
        return {"rope_type": "default", "rope_theta": theta}
    parameters: Config = {"rope_type": kind, "rope_theta": theta, "factor": factor}
    if kind == "yarn":
        parameters["original_max_position_embeddings"] = model.count(
            "rope.scaling.original_context_length", model.count("context_length")
        )
        for key, name in _YARN_KEYS.items():
            if f"rope.scaling.{key}" in model:
                parameters[name] = model.number(f"rope.scaling.{key}")
    return parameters


def rotated_share(model: Hyperparameters, head_size: int, default: float = 1.0) -> float:
    """The `partial_rotary_factor`, from which vLLM gets the number of rotated channels by rounding down."""
    if (rotated := model.count("rope.dimension_count", int(head_size * default))) > head_size:
        raise model.refusal("rope.dimension_count", f"is {rotated}, more than the head size, {head_size}")
    share = rotated / head_size
    return share if int(head_size * share) == rotated else math.nextafter(share, 1)


def with_partial_rotation(model: Hyperparameters, config: Config, default: float) -> Config:
    """The config of a model that rotates only a part of each head."""
    share = {"partial_rotary_factor": rotated_share(model, config["head_dim"], default)}
    return config | share | {"rope_parameters": config["rope_parameters"] | share}


def with_llama3_scaling(model: Hyperparameters, parameters: Config, head_size: int) -> Config:
    """Add Llama 3's scaling, of which the file keeps only a divisor for each frequency."""
    divisors = model.floats(FREQUENCY_DIVISORS, head_size // 2)
    if not model.has_tensor(FREQUENCY_DIVISORS) or set(divisors) == {1}:
        return parameters
    is_plain = parameters["rope_type"] == "default" and parameters["rope_theta"] > 1
    if divisors and is_plain and (scaling := solve_llama3_scaling(divisors, parameters["rope_theta"])):
        return parameters | scaling
    raise model.tensor_refusal(FREQUENCY_DIVISORS, "is not Llama 3's rope scaling")


def solve_llama3_scaling(divisors: Sequence[float], theta: float) -> Config | None:
    """Parameters that reproduce `divisors`, if there are any."""
    factor = divisors[-1]
    if factor <= 1 or not all(1 <= divisor <= factor < math.inf for divisor in divisors):
        return None
    turns = [theta ** (-i / len(divisors)) / math.tau for i in range(len(divisors))]
    # The unscaled share of a frequency is a line in its turns per token, clipped to 0..1.
    shares = [(factor / divisor - 1) / (factor - 1) for divisor in divisors]
    for length, low, high in _candidate_ramps(turns, shares):
        blend = (min(max((length * turn - low) / (high - low), 0), 1) for turn in turns)
        rebuilt = (factor / (1 + share * (factor - 1)) for share in blend)
        if all(math.isclose(a, b, rel_tol=1e-5) for a, b in zip(rebuilt, divisors, strict=True)):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": low,
                "high_freq_factor": high,
                "original_max_position_embeddings": length,
            }
    return None


def _candidate_ramps(turns: list[float], shares: list[float]) -> Iterator[tuple[int, float, float]]:
    """(original length, low, high) for lines through the ramp's ends.

    Only the ratios of the three matter, so the length is chosen to put `low` at 1, as published.
    """
    first = next(i for i, share in enumerate(shares) if share < 1)
    last = shares.index(0) - 1
    # With fewer than two frequencies on the ramp, their neighbours pin the line.
    for i, j in ((first, last), (first - 1, first), (last, last + 1)):
        if not 0 <= i < j or shares[i] <= shares[j] or turns[i] <= turns[j]:
            continue
        span = (turns[i] - turns[j]) / (shares[i] - shares[j])
        start = turns[j] - shares[j] * span
        if start > 2**-32 and (length := round(1 / start)):
            low, high = length * start, length * (start + span)
            if round(low, 3) < round(high, 3):
                yield length, round(low, 3), round(high, 3)
            yield length, low, high
