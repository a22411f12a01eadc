"""Which type each matrix of a synthetic file has."""

import random
from collections.abc import Callable

Mix = Callable[[str, int, int], str]
"""From a matrix's name within its block, the block's number and the number of layers, to the name of a type."""

# The matrices of a popular 27B "UD" file. 96 of its Q8_0 ones are tiny, but here every matrix draws from the same urn.
_XL_COUNTS = {"Q5_K": 191, "Q8_0": 110, "IQ4_XS": 70, "Q4_K": 69, "Q6_K": 56, "IQ4_NL": 6, "Q3_K": 3, "IQ3_S": 1}


def _q4_k_m(name: str, index: int, layers: int) -> str:
    """Some matrices are finer in the first and the last eighth of the layers, and in every third one between."""
    eighth = layers // 8
    is_plain_layer = eighth <= index < 7 * eighth and (index - eighth) % 3 != 2
    may_be_finer = name in ("attn_v", "attn_qkv") or name.startswith("ffn_down")
    return "Q6_K" if name == "output" or (may_be_finer and not is_plain_layer) else "Q4_K"


def _i_quant(plain: str, finer: str, *always_finer: str) -> Mix:
    def choose(name: str, index: int, layers: int) -> str:
        is_finer = name in always_finer or (name.startswith("ffn_down") and index < layers // 8)
        return "Q6_K" if name == "output" else finer if is_finer else plain

    return choose


def _dealt(name: str, index: int, layers: int) -> str:
    return random.Random(f"{name} {index}").choices(list(_XL_COUNTS), list(_XL_COUNTS.values()))[0]


MIXES: dict[str, Mix] = {
    "Q4_K_M": _q4_k_m,
    "Q4_K_XL": _dealt,
    "IQ4_XS": _i_quant("IQ4_XS", "Q5_K", "attn_v", "attn_qkv"),
    "IQ3_M": _i_quant("IQ3_S", "Q4_K", "attn_v", "attn_qkv", "attn_output"),
    "Q8_0": lambda *_: "Q8_0",
}
"""All but Q4_K_XL follow `llama-quantize`."""
