"""The methods of a frozen SciPy distribution that are derived from the basic queries of a scalar marginal.

The last two axes of each array are (row_count, batch_size).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from posteriori.compiler.graph.array_ops import broadcast
from posteriori.compiler.graph.elementwise import less_equal, where
from posteriori.compiler.graph.node import Node, constant, make_data_leaf
from posteriori.compiler.runtime.program import Program
from posteriori.errors import InferenceError, PosterioriError
from posteriori.inference.queries.estimate import Estimate, combine_methods
from posteriori.inference.queries.integrand import THRESHOLD
from posteriori.inference.queries.quantiles import compute_quantiles, estimate_quantiles
from posteriori.inference.queries.scalar_marginal import MAX_DETERMINISTIC_ERROR, ScalarMarginal
from posteriori.numerics.segments import zero_nonfinite
from posteriori.utils.arrays import Array

# The minimum number of draws that `rvs` generates. Stratified resampling and the Metropolis moves treat the draws
# jointly, so a smaller request returns a subset.
MIN_DRAW_COUNT = 256
# The tail probability p below which computing 1 - p loses too much relative accuracy.
SMALL_TAIL_PROBABILITY = 1e-4
# The absolute tolerance of an entropy, in nats, unless the error bound of the marginal is larger.
ENTROPY_ATOL_NATS = 1e-4
# The maximum number of terms in the entropy of a discrete marginal, which limits memory use.
MAX_ENTROPY_TERMS = 1_000_000
# The maximum number of Gauss-Legendre panels between two consecutive quantiles in the entropy integral.
MAX_ENTROPY_PANELS = 16
# The number of Gauss-Legendre nodes per panel of the entropy integral.
ENTROPY_RULE_ORDER = 6
# The number of quantiles that locate the values over which a discrete entropy is summed.
DISCRETE_ENTROPY_QUANTILE_COUNT = 2001
# The number of quantiles that serve as breakpoints of the differential entropy integral.
CONTINUOUS_ENTROPY_QUANTILE_COUNT = 33
# The normal z-score of the outermost quantile in the entropy of a sampled marginal, whose far tails are unresolved.
MAX_SAMPLED_Z_SCORE = 2.6
# The normal z-score of the outermost quantile in a deterministically computed discrete entropy.
MAX_DISCRETE_Z_SCORE = 6.5
# The normal z-score of the outermost quantile in a deterministically computed differential entropy.
MAX_CONTINUOUS_Z_SCORE = 5


def draw_variates(sample: Callable[[int, int], Array], shape: tuple[int, ...], size: Any, random_state: Any) -> Any:
    """Implement SciPy's `rvs` for a marginal of `shape`, given `sample(draw_count, seed)`."""
    result_shape = shape if size is None else tuple(np.atleast_1d(size).tolist())
    sample_shape = result_shape[: len(result_shape) - len(shape)]
    if sample_shape + shape != result_shape or not all(
        isinstance(length, int) and length >= 0 for length in result_shape
    ):
        fix = f"For 100 draws, write size={(100, *shape)}, or use sample(100)."
        raise PosterioriError(f"size is {size!r}, which is not a shape that ends in {shape}", fix=fix)
    rng = np.random.default_rng(
        random_state.randint(1 << 31) if isinstance(random_state, np.random.RandomState) else random_state
    )
    draw_count = math.prod(sample_shape)
    return sample(max(draw_count, MIN_DRAW_COUNT), int(rng.integers(1 << 62)))[:draw_count].reshape(result_shape)[()]


def compute_log_probability(marginal: ScalarMarginal, x: Array, kind: Literal["pdf", "pmf", "cdf", "sf"]) -> Estimate:
    """Return the log of the function `kind` at `x`, from the closed form if there is one, which avoids underflow."""
    distribution, is_tail = marginal.closed_form, kind in ("cdf", "sf")
    if (
        distribution
        and not distribution.has_atoms
        and (is_tail or distribution.is_discrete == (kind == "pmf"))
        and (x == x[:, :1]).all()
    ):

        def build_program() -> Program | None:
            node = (
                distribution.guarded_log_tail(THRESHOLD, kind == "sf")
                if is_tail
                else distribution.guarded_log_density(THRESHOLD)
            )
            return None if node is None else Program([node], [THRESHOLD])

        program = marginal.state.get_or_build(("log_probability", kind, marginal.node), build_program)
        if program and np.isfinite(x).all():
            [log_values] = program(marginal.state.data, [x[None, :, 0]])
            log_values = np.broadcast_to(log_values, (marginal.shape[0], len(x), marginal.shape[1])).swapaxes(0, 1)
            magnitudes = np.abs(log_values) if is_tail else np.fmax(np.abs(log_values), 1)
            return Estimate(log_values, marginal.simplified_query.formula_rtol * zero_nonfinite(magnitudes))
    if not is_tail:
        return (marginal.estimate_pmf(x) if kind == "pmf" else marginal.estimate_density(x)).compute_log()
    tail = marginal.estimate_tail(x, kind == "sf")
    is_large = tail.value > 0.5
    complement, error, method = marginal.estimate_tail(np.where(is_large, x, np.nan), kind != "sf")
    return tail.compute_log().merge(is_large, Estimate(np.log1p(-complement), error / (1 - complement - error), method))


def compute_upper_quantile(marginal: ScalarMarginal, p: Array) -> Estimate:
    """Return the inverse survival function. For small `p` it is minus the quantile of the negated expression."""
    if not ((p >= 0) & (p <= 1)).all():
        raise PosterioriError("isf takes probabilities between 0 and 1", fix="Write 5% as 0.05.")
    is_small = (p < SMALL_TAIL_PROBABILITY) & (p > 0)
    quantiles = estimate_quantiles(marginal, np.where(is_small, 0.5, 1 - p))
    if not is_small.any():
        return quantiles
    negated = ScalarMarginal(marginal.state, -marginal.node, marginal.text)
    negated_quantiles = estimate_quantiles(negated, np.where(is_small, p, 0.5))
    return quantiles.merge(is_small, negated_quantiles._replace(value=-negated_quantiles.value))


def compute_support(marginal: ScalarMarginal) -> Array:
    """Return the lower and upper bounds of the support along a new first axis."""
    if marginal.is_discrete and not marginal.closed_form:  # the enumeration of values may have been truncated
        return np.stack([marginal.compute_support_bound(False), marginal.compute_support_bound(True)])
    return compute_quantiles(marginal, np.array([0.0, 1.0])[:, None, None])


def _compute_mean(marginal: ScalarMarginal, node: Node, text: str) -> Estimate:
    return ScalarMarginal(marginal.state, broadcast(node, marginal.node.plate, ()), text).estimate_mean()


def compute_raw_moment(marginal: ScalarMarginal, order: int) -> Estimate:
    if isinstance(order, bool) or not isinstance(order, Integral) or order < 0:
        raise PosterioriError(f"the order of a moment is {order!r}, but it must be a non-negative integer")
    if order == 0:
        return Estimate.from_exact(np.ones(marginal.shape))
    if order == 1:
        return marginal.estimate_mean()
    if order == 2:
        (mean, mean_error, method), (variance, variance_error, _) = (
            marginal.estimate_mean(),
            marginal.estimate_variance(),
        )
        error = zero_nonfinite(variance_error + mean_error * (2 * np.abs(mean) + mean_error))
        return Estimate(np.where(np.isfinite(mean), variance + mean * mean, np.inf), error, method)
    return _compute_mean(marginal, marginal.node ** int(order), f"({marginal.text})^{order}")


def _compute_standardized_moment(marginal: ScalarMarginal, order: int) -> Estimate:
    """Return E[((x - mean) / sd)^order]. Centering first avoids cancellation when the mean is large."""
    mean, variance, moment_error = marginal.moments[:3]
    is_defined = np.isfinite(variance) & (variance > 0)
    if not is_defined.any():
        return Estimate.from_exact(np.full(marginal.shape, np.nan))
    location, scale = (make_data_leaf((name, marginal.node), marginal.node.plate) for name in ("location", "scale"))
    cache = marginal.state.data.cache
    cache[location], cache[scale] = (
        np.where(is_defined, mean, 0)[:, None],
        np.sqrt(np.where(is_defined, variance, 1))[:, None],
    )
    moment, error, method = _compute_mean(
        marginal, ((marginal.node - location) / scale) ** order, f"power {order} of {marginal.text}"
    )
    # The errors of the mean and the sd propagate through the moments of orders `order - 1` and `order`.
    error = error + order * moment_error * (1 + 2 * np.abs(moment))
    return Estimate(np.where(is_defined, moment, np.nan), zero_nonfinite(error), method)


def _compute_excess_kurtosis(marginal: ScalarMarginal) -> Estimate:
    kurtosis = _compute_standardized_moment(marginal, 4)
    return kurtosis._replace(value=kurtosis.value - 3)


def compute_stats(marginal: ScalarMarginal, letters: str) -> Estimate:
    """Return the statistics that `letters` select, in the order mean, variance, skewness, excess kurtosis."""
    statistic_functions: dict[str, Callable[[], Estimate]] = {
        "m": marginal.estimate_mean,
        "v": marginal.estimate_variance,
        "s": lambda: _compute_standardized_moment(marginal, 3),
        "k": lambda: _compute_excess_kurtosis(marginal),
    }
    if not (isinstance(letters, str) and letters and {*letters} <= statistic_functions.keys()):
        raise PosterioriError(f"moments is {letters!r}, but it must be made of the letters m, v, s and k")
    return Estimate.stack(
        [compute_statistic() for letter, compute_statistic in statistic_functions.items() if letter in letters]
    )


def build_expectation_query(
    function: Any, lower: Any, upper: Any, conditional: bool
) -> Callable[[ScalarMarginal], Estimate]:
    """Trace `function`, and return a query that implements SciPy's `expect` for a scalar marginal."""
    from posteriori.modeling.translation.tracing import trace_function

    if not all(bound is None or (isinstance(bound, Real) and bound == bound) for bound in (lower, upper)):
        raise PosterioriError(f"lb and ub are {lower!r} and {upper!r}, but each must be a scalar")
    traced = trace_function("given to expect", function or (lambda x: x), (None,))

    def compute_expectation(marginal: ScalarMarginal) -> Estimate:
        x, indicator = marginal.node, constant(1)
        indicator *= 1 if lower is None else less_equal(float(lower), x)
        indicator *= 1 if upper is None else less_equal(x, float(upper))
        integral = _compute_mean(marginal, where(indicator, traced(x), 0), f"the function of {marginal.text}")
        if not conditional or indicator.scalar_value == 1:
            return integral
        mass = ScalarMarginal(marginal.state, indicator, marginal.text).estimate_probability()
        ratio = integral.value / mass.value
        error = (integral.error + zero_nonfinite(np.abs(ratio)) * mass.error) / (mass.value - mass.error).clip(0)
        return Estimate(ratio, error, combine_methods(integral.method, mass.method))

    return compute_expectation


def _compute_entropy_terms(p: Array) -> Array:
    return np.where(p > 0, -p * np.log(p), 0.0)


def _compute_quantiles_at_z_scores(
    marginal: ScalarMarginal, max_z_score: float, quantile_count: int
) -> tuple[Array, float]:
    """Return quantiles at evenly spaced normal z-scores, and the tail probability beyond each end."""
    p = np.array([math.erfc(-z / math.sqrt(2)) / 2 for z in np.linspace(-max_z_score, max_z_score, quantile_count)])
    return compute_quantiles(marginal, p[:, None, None]), p[0]


def _compute_discrete_entropy(marginal: ScalarMarginal, max_z_score: float) -> tuple[Array, Array]:
    """Return the entropy as a sum over values, and its error, which is the probability that the sum omits."""
    values = _compute_quantiles_at_z_scores(
        marginal, max_z_score, 2 if marginal.is_integer else DISCRETE_ENTROPY_QUANTILE_COUNT
    )[0]
    if marginal.is_integer:
        value_count = np.nanmax(values[1] - values[0], initial=0) + 1
        values = values[0] + np.arange(min(value_count, MAX_ENTROPY_TERMS // values[0].size + 1))[:, None, None]
    values = np.sort(np.where(np.diff(values, axis=0, prepend=-np.inf) > 0, values, np.nan), 0)
    mass = np.nan_to_num(marginal.pmf(values[: np.isfinite(values).sum(0).max()], approximate=True))
    return _compute_entropy_terms(mass).sum(0), np.abs(mass.sum(0) - 1)


def _compute_continuous_entropy(marginal: ScalarMarginal, max_z_score: float, tolerance: float) -> tuple[Array, Array]:
    """Return the entropy and its error, by composite Gauss-Legendre quadrature with panels halved until convergence.

    The tails beyond the extreme quantiles are approximated as exponential.
    """
    quantiles, tail = _compute_quantiles_at_z_scores(marginal, max_z_score, CONTINUOUS_ENTROPY_QUANTILE_COUNT)
    nodes, weights = np.polynomial.legendre.leggauss(ENTROPY_RULE_ORDER)
    entropy, panel_count, error = np.full(marginal.shape, np.inf), 1, np.full(marginal.shape, np.inf)
    while panel_count <= MAX_ENTROPY_PANELS and (error > tolerance).any():
        unit_nodes = ((np.arange(panel_count)[:, None] + (nodes + 1) / 2) / panel_count).reshape(-1, 1, 1, 1)
        widths = np.diff(quantiles, axis=0)
        x = quantiles[:-1] + unit_nodes * widths
        density = marginal.pdf(x.reshape(-1, *marginal.shape), approximate=True).reshape(x.shape)
        rule_weights = np.tile(weights / (2 * panel_count), panel_count).reshape(unit_nodes.shape) * widths
        mass = (rule_weights * density).sum((0, 1))
        central_entropy = (rule_weights * _compute_entropy_terms(density * (1 - 2 * tail) / mass)).sum((0, 1))
        tail_entropy = sum(
            tail * (1 - np.log(np.maximum(end_density, tail / np.ptp(quantiles, axis=0))))
            for end_density in density[[0, -1], [0, -1]]
        )
        error, entropy = (
            np.maximum(np.abs(central_entropy + tail_entropy - entropy), np.abs(mass + 2 * tail - 1)),
            central_entropy + tail_entropy,
        )
        panel_count *= 2
    return entropy, error


def compute_entropy(marginal: ScalarMarginal) -> Estimate:
    """Return the entropy in nats, to `ENTROPY_ATOL_NATS` or to the error bound of the marginal if that is larger."""
    state, method = marginal.state, marginal.cdf_method
    tolerance = max(ENTROPY_ATOL_NATS, float(np.nanmax(marginal.error_bound)))
    is_sampled = tolerance > MAX_DETERMINISTIC_ERROR
    if marginal.is_discrete:
        entropy, error = _compute_discrete_entropy(
            marginal, MAX_SAMPLED_Z_SCORE if is_sampled else MAX_DISCRETE_Z_SCORE
        )
    else:
        entropy, error = _compute_continuous_entropy(
            marginal, MAX_SAMPLED_Z_SCORE if is_sampled else MAX_CONTINUOUS_Z_SCORE, tolerance
        )
    for batch_index in np.flatnonzero(~(error <= tolerance).all(0) & state.valid_mask).tolist():
        message = (
            f"the entropy of {marginal.text} could not be computed to tolerance={tolerance:.2g}: "
            "it may have a point mass, or too many values"
        )
        entropy[:, batch_index] = state.record_error(
            batch_index, InferenceError(message, fix="Describe it by its sd or an interval.")
        )
    # The estimated error covers the summation; the error of the probabilities adds to it.
    return Estimate(entropy, np.fmax(error, tolerance) + marginal.error_bound, method)
