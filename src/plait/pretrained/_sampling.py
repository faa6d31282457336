import numpy as np

from plait import ops
from plait._base import real_number, whole_number
from plait.engine.internal import TensorLike, as_tensor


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
    with np.errstate(over="ignore"):
        gaps = (values if tokens is None else values[tokens]) - np.float64(values[best])
        weights = np.exp(gaps / temperature)
    if top_p < 1:
        ranked = np.sort(weights)[::-1]
        sums = ranked.cumsum()
        min_p = max(min_p, ranked[sums.searchsorted(top_p * sums[-1])])
    sums = (weights * (weights >= min_p) if min_p else weights).cumsum()
    drawn = sums.searchsorted(float(draw) * sums[-1], "right")
    return int(drawn if tokens is None else tokens[drawn])


def check_sampling(owner: str, temperature: float, top_k: int, top_p: float, min_p: float) -> None:
    real_number(owner, "a temperature", temperature)
    whole_number(owner, "a top_k", top_k, least=0)
    real_number(owner, "a top_p", top_p, 0, 1)
    real_number(owner, "a min_p", min_p, 0, 1)
