import numpy as np

from plait import ops
from plait._base import Array, real_number, whole_number
from plait.engine.internal import TensorLike, as_tensor

_BLOCK = 256


def sample(
    scores: TensorLike,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    rng: np.random.Generator | None = None,
) -> int:
    """Draw a token from a vector of scores. A score of minus infinity is never drawn.

    The settings apply in the order in which they are listed.

    Args:
        temperature: Divides the scores. At 0, the best token is taken.
        top_k: Keeps only so many of the best, and any that tie with them. 0 keeps all.
        top_p: Keeps the fewest of the best whose probabilities add up to this.
        min_p: Keeps those that are at least this share as likely as the best.
        rng: What to draw with. By default it is plait's own, which `plait.seed` fixes.
    """
    check_sampling("sample", temperature, top_k, top_p, min_p)
    scores = as_tensor("sample", scores)
    if scores.ndim != 1 or not scores.size:
        raise ValueError(f"[sample] expected one vector of scores, got shape {scores.shape}")
    # The draw is recorded before the scores are read, so that a batch takes one turn for both.
    draw = 0.0 if not temperature else ops.uniform() if rng is None else rng.random()
    values = ops.stop_gradient(scores).numpy()
    best = int(values.argmax())  # NaN counts as the largest.
    if not np.isfinite(values[best]):
        raise ValueError(f"[sample] expected a finite best score, got {values[best]}")
    if not temperature:
        return best
    tokens = None
    if 0 < top_k < len(values):
        tokens = np.flatnonzero(values >= np.partition(values, -top_k)[-top_k])
    factor = min(max(1 / float(temperature), 1e-37), 1e38)  # So that float32 holds it.
    with np.errstate(over="ignore", under="ignore"):
        weights = (values if tokens is None else values[tokens]) - np.float32(values[best])
        weights *= factor  # In place, since a new array this large costs more than its arithmetic.
        np.exp(weights, out=weights)
    if top_p < 1:
        ranked = np.sort(weights)[::-1]
        sums = ranked.cumsum(dtype=np.float64)
        min_p = max(min_p, ranked[sums.searchsorted(top_p * sums[-1])])
    drawn = _place_of(float(draw), weights * (weights >= min_p) if min_p else weights)
    return int(drawn if tokens is None else tokens[drawn])


def _place_of(share: float, weights: Array) -> int:
    """Where the running sum passes a share of the total. Such sums are slow, so it takes blocks."""
    starts = np.arange(0, len(weights), _BLOCK)
    ends = np.add.reduceat(weights, starts).cumsum(dtype=np.float64)
    block = ends.searchsorted(target := share * ends[-1], "right")
    sums = weights[starts[block] :][:_BLOCK].cumsum(dtype=np.float64)
    place = sums.searchsorted(target - ends[block - 1] if block else target, "right")
    # Rounding may take it past the block's last weight that is not zero.
    return int(starts[block] + min(place, sums.searchsorted(sums[-1])))


def check_sampling(owner: str, temperature: float, top_k: int, top_p: float, min_p: float) -> None:
    real_number(owner, "a temperature", temperature)
    whole_number(owner, "a top_k", top_k, least=0)
    real_number(owner, "a top_p", top_p, 0, 1)
    real_number(owner, "a min_p", min_p, 0, 1)
