"""The frequencies of rotary positions, with the scalings that stretch a model's context."""

import math

import numpy as np

from plait._base import Array
from plait.pretrained._hub.folder import Config

_HUGE = 1e30


def rotary_section(config: Config) -> Config:
    """Older files have some of its keys at the top, and the rest under rope_scaling."""
    section = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    outer = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    section = Config(config.path, outer | section.values)
    key = "original_max_position_embeddings"
    return section | {key: config.count(key, section.count(key))}


def read_rotary(rope: Config, width: int, context: int, base: float) -> tuple[list[float], float]:
    """The radians a position of each pair in a head of that width, and a factor for the result."""
    rope.require_usual({"partial_rotary_factor": 1})
    if width % 2:
        raise ValueError(
            f"[pretrained] expected heads of an even width, got {width} in {rope.path}"
        )
    key = "rope_type" if "rope_type" in rope.values else "type"
    # "dynamic" changes the frequencies only beyond the context, where plait raises.
    kind = rope.choice(key, "default", ["default", "dynamic", "linear", "llama3", "yarn"])
    base = rope.number("rope_theta", base, 1.001, _HUGE)
    # They are in float32 because the models were trained with that rounding.
    plain = 1 / np.float32(base) ** (np.arange(0, width, 2, dtype=np.float32) / width)
    if kind in ("default", "dynamic"):
        return plain.tolist(), 1.0
    original = rope.count("original_max_position_embeddings", context)
    factor = rope.number("factor", context / original if kind == "yarn" else ..., 1e-3, _HUGE)
    kept: Array | float = 0.0  # How much of each frequency is left as it was.
    if kind == "llama3":
        low = rope.number("low_freq_factor", ..., 0, _HUGE)
        high = rope.number("high_freq_factor", ..., low + 1e-6, _HUGE)
        kept = np.clip((original * plain / math.tau - low) / (high - low), 0, 1)
    elif kind == "yarn":
        kept = _kept_by_yarn(rope, width, original, base)
    scaled = plain / factor * (1 - kept) + plain * kept
    return scaled.tolist(), _yarn_scale(rope, factor) if kind == "yarn" else 1.0


def _kept_by_yarn(rope: Config, width: int, original: int, base: float) -> Array:
    def pair_that_turns(key: str, default: float) -> float:
        turns: float = rope.number(key, 0, 0, _HUGE) or default
        return width * math.log(original / (turns * math.tau)) / (2 * math.log(base))

    low, high = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    pairs = np.arange(width // 2, dtype=np.float32)
    return np.asarray(1 - np.clip((pairs - low) / (high - low or 0.001), 0, 1))


def _yarn_scale(rope: Config, factor: float) -> float:
    def scale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    own, overall = (rope.number(key, 0, 0, _HUGE) for key in ("mscale", "mscale_all_dim"))
    usual = scale(own) / scale(overall) if own and overall else scale(1)
    return float(rope.number("attention_factor", usual, 0, _HUGE))
