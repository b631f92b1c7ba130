import numpy as np
import pytest
from scipy.optimize import curve_fit

from edgewise.errors import EdgewiseError
from edgewise.stats.fits import fit_decay

X = np.arange(2.0, 18, 2)


def decay(x, a, b, c):
    return b - c * 0.95 ** (a * x)


@pytest.mark.parametrize("truth", [(2, 0.1, -0.9), (-3, 1.0, 0.05), (12, 0.5, 1.0), (0.2, -1, -2)])
def test_exact_points_give_back_their_parameters(truth):
    fit = fit_decay(X, decay(X, *truth))
    assert (fit.a, fit.b, fit.c, fit.r2) == pytest.approx((*truth, 1), rel=1e-4)
    np.testing.assert_allclose(fit.predict(X), decay(X, *truth), atol=1e-6)


def test_noisy_points_match_curve_fit():
    y = decay(X, 4, 0.2, -0.9) + np.random.default_rng(0).normal(0, 0.02, len(X))
    twin, _ = curve_fit(decay, X, y, p0=(4, 0.2, -0.9))
    fit = fit_decay(X, y)
    assert (fit.a, fit.b, fit.c) == pytest.approx(twin, rel=1e-4)
    assert fit.r2 == pytest.approx(1 - np.var(y - decay(X, *twin)) / np.var(y))


@pytest.mark.parametrize("x", [X, X + 10_000])
def test_a_straight_line_is_fitted_with_finite_parameters(x):
    fit = fit_decay(x, 1 - X / 20)
    np.testing.assert_allclose(fit.predict(x), 1 - X / 20, atol=1e-3)


def test_what_cannot_be_fitted():
    assert fit_decay(X[:4], X[:4] ** 2) is None
    assert fit_decay(X[:5], X[:5] ** 2) is not None
    assert fit_decay([1, 1, 2, 2, 3], X[:5]) is None
    assert fit_decay(X, 0 * X) is None
    with pytest.raises(EdgewiseError, match="equally long"):
        fit_decay(X, X[1:])
