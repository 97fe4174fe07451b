"""Tests of batched damped Newton maximization, on functions whose maxima and Hessians have closed forms.

An objective maps positions (dimension, point_count, start_count) to values (point_count, start_count).
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize

from posteriori.numerics.newton import MultistartPruner, estimate_curvature, maximize_newton

TOLERANCE = 1e-6  # The convergence tolerance: the allowed distance from the maximum, in standard deviations.
MEAN = np.array([3.0, -200.0, 0.01])
SDS = np.array([1.0, 50.0, 0.02])
COVARIANCE = np.outer(SDS, SDS) * np.array([[1, 0.9, -0.3], [0.9, 1, 0], [-0.3, 0, 1]])
PRECISION = np.linalg.inv(COVARIANCE)


def compute_gaussian_value_and_gradient(x, _):
    residual = x - MEAN[:, None, None]
    gradient = -np.tensordot(PRECISION, residual, 1)
    return 0.5 * (residual * gradient).sum(0), gradient


def compute_gaussian_value(x, start_indices):
    return compute_gaussian_value_and_gradient(x, start_indices)[0]


def compute_double_well_value(x, _):
    """Return a function with maxima at -1 and 1, and a minimum at 0."""
    return -10 * (x[0] ** 2 - 1) ** 2


def maximize(objective, starts, value_and_gradient=None, max_iterations=120, pruner=None):
    """Maximize from each column of `starts`, with an initial scale of 1 in every coordinate."""
    starts = np.array(starts, float)
    max_scale = np.full(len(starts), 1e6)
    return maximize_newton(
        objective, value_and_gradient, starts, np.ones_like(starts), max_scale, TOLERANCE, max_iterations, pruner
    )


with_and_without_gradient = pytest.mark.parametrize(
    "value_and_gradient", [None, compute_gaussian_value_and_gradient], ids=["values only", "with gradient"]
)


@with_and_without_gradient
def test_correlated_gaussian_gives_its_mean_and_a_factor_of_its_covariance(value_and_gradient):
    result = maximize(compute_gaussian_value, np.zeros((3, 1)), value_and_gradient)
    assert result.converged.all()
    assert_allclose((result.position[:, 0] - MEAN) / SDS, 0, atol=TOLERANCE)
    standardized_factor = result.scale_factor[..., 0] / SDS[:, None]
    assert_allclose(standardized_factor @ standardized_factor.T, COVARIANCE / np.outer(SDS, SDS), atol=1e-5)


@with_and_without_gradient
def test_finite_difference_curvature_of_a_gaussian_is_its_precision(value_and_gradient):
    steps = np.diag(SDS)[..., None]
    curvature = estimate_curvature(compute_gaussian_value, value_and_gradient, MEAN[:, None] + 0.1, steps, np.arange(1))
    assert_allclose(curvature[..., 0], PRECISION * np.outer(SDS, SDS), rtol=1e-9)


def test_rosenbrock_function_converges_from_several_starts():
    result = maximize(lambda x, _: -optimize.rosen(x), [[-1.2, 0, 3], [1, 0, -2]])
    assert result.converged.all()
    assert_allclose(result.position, 1, atol=1e-3)


def test_exhausted_iteration_limit_is_reported_as_not_converged():
    assert not maximize(lambda x, _: -optimize.rosen(x), [[-1.2], [1]], max_iterations=2).converged.any()


def test_unbounded_objective_is_reported_as_not_converged():
    assert not maximize(lambda x, _: x[0], [[0.0]]).converged.any()


def test_each_start_may_have_a_different_objective():
    shapes = np.array([0.5, 3.0, 400.0])
    # The log density of the logarithm of a Gamma(shape, 1) variable has its maximum at log(shape).
    result = maximize(lambda x, start_indices: shapes[start_indices] * x[0] - np.exp(x[0]), np.zeros((1, 3)))
    assert result.converged.all()
    assert_allclose(result.position[0], np.log(shapes), atol=1e-5)
    assert_allclose(np.abs(result.scale_factor[0, 0]), shapes**-0.5, rtol=1e-4)


def test_search_stays_inside_the_support():
    result = maximize(lambda x, _: np.where(x[0] > 0, 2 * np.log(x[0]) - x[0], -np.inf), [[1e-4, 50]])
    assert result.converged.all()
    assert_allclose(result.position, 2, atol=1e-5)


@pytest.mark.parametrize("has_pruner", [False, True])
def test_starts_in_a_convex_region_reach_both_maxima(has_pruner):
    result = maximize(compute_double_well_value, [[-0.2, 0.1, 0.3]], pruner=MultistartPruner() if has_pruner else None)
    assert result.converged.all()
    assert_allclose(result.position[0], [-1, 1, 1], atol=1e-5)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.floats(-100, 100), st.integers(-6, 3))
def test_student_t_mode_is_found_at_any_location_and_scale(standardized_location, exponent):
    scale = 10.0**exponent
    result = maximize(lambda x, _: -2.5 * np.log1p((x[0] / scale - standardized_location) ** 2 / 4), [[0.0]])
    assert result.converged.all()
    assert_allclose(result.position / scale, standardized_location, rtol=0, atol=1e-5)
