"""Comparing float32 results with exact ones."""

import numpy as np


def assert_close(got, expected, tolerance=1e-5, what=""):
    """Against the largest element, since a sum's rounding depends on its terms, not its result."""
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.shape == expected.shape, what
    scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
    if not (np.abs(got.astype(float) - expected) <= tolerance * scale).all():
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale, err_msg=what)
