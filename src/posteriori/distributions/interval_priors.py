"""Quantile matching for `between=[low, high]`: finds the two parameters that give these 5% and 95% quantiles."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from posteriori.compiler.graph.array_ops import list_elements
from posteriori.compiler.graph.elementwise import exp, floor, log, sqrt
from posteriori.compiler.graph.node import Node, constant, make_placeholder
from posteriori.compiler.graph.special import beta_quantile, gamma_quantile, log_beta_cdf
from posteriori.compiler.runtime.program import Interpreter
from posteriori.distributions.base import Distribution
from posteriori.distributions.bounded import Beta, LogUniform, Uniform
from posteriori.distributions.discrete import DiscreteUniform, NegativeBinomial
from posteriori.distributions.family import logit
from posteriori.distributions.half_line import HalfStudentT
from posteriori.distributions.location_scale import (
    Cauchy,
    Gumbel,
    Laplace,
    LocationScaleFamily,
    Logistic,
    Normal,
    student_abs_isf,
)
from posteriori.distributions.numeric_ops import build_bisection
from posteriori.distributions.positive import Gamma, InverseGamma, LogNormal, Pareto, Weibull
from posteriori.errors import ModelError
from posteriori.utils.arrays import Array

# Lower end of the bisection bracket for a shape parameter.
MIN_SHAPE = 0.005
# Upper end of the bisection bracket for a shape parameter.
MAX_SHAPE = 1e25
# Iteration limit of Newton's method, reached only if there is no solution or the iteration stalls.
MAX_NEWTON_ITERATIONS = 100
# Step in the log parameters for the finite-difference Jacobian. It trades truncation error against rounding error.
FINITE_DIFFERENCE_STEP = 1e-6
# Relative cutoff below which singular values of the Jacobian are discarded as rounding error.
JACOBIAN_RCOND = 1e-15
# Convergence tolerance of Newton's method, in log odds. It is just above the accuracy of the beta cdf and quantile.
RESIDUAL_ATOL = 1e-10

UPPER_END_LOG_ODDS = math.log(19)  # logit(0.95)
_NORMAL_UPPER_QUANTILE = 1.6448536269514722  # the 95% quantile of Normal(0, 1)
# The ratio of the 95% quantile to the 5% quantile of a half-normal distribution.
_HALF_NORMAL_RATIO = 1.959963984540054 / 0.06270677794321379

IntervalSolver = Callable[[Node, Node], Distribution]


def _match_location_scale(low: Node, high: Node, standard_low: float, standard_high: float) -> tuple[Node, Node]:
    """Return the location and scale that map `standard_low` to `low` and `standard_high` to `high`."""
    scale = (high - low) / (standard_high - standard_low)
    return 0.5 * (low + high) - 0.5 * (standard_low + standard_high) * scale, scale


def _solve_normal(low: Node, high: Node) -> tuple[Node, Node]:
    return _match_location_scale(low, high, -_NORMAL_UPPER_QUANTILE, _NORMAL_UPPER_QUANTILE)


def _make_location_scale_solver(family: type[LocationScaleFamily]) -> IntervalSolver:
    def solve(low: Node, high: Node) -> Distribution:
        standard_low, standard_high = (
            float(family(0, 1).quantile_from_logit(constant(log_odds)).attr)
            for log_odds in (-UPPER_END_LOG_ODDS, UPPER_END_LOG_ODDS)
        )
        return family(*_match_location_scale(low, high, standard_low, standard_high))

    return solve


def _solve_uniform(low: Node, high: Node) -> tuple[Node, Node]:
    return low - (high - low) / 18, high + (high - low) / 18


def _solve_discrete_uniform(low: Node, high: Node) -> Distribution:
    padding = floor((high - low) / 18)
    return DiscreteUniform(low - padding, high + padding)


def _solve_weibull(low: Node, high: Node) -> Distribution:
    location, scale = _match_location_scale(log(low), log(high), math.log(-math.log(0.95)), math.log(math.log(20)))
    return Weibull(1 / scale, exp(location))


def _solve_pareto(low: Node, high: Node) -> Distribution:
    location, scale = _match_location_scale(log(low), log(high), -math.log(0.95), math.log(20))
    return Pareto(1 / scale, exp(location))


def _solve_shape(quantile: Callable[[Node, Node], Node], ratio: Node) -> Node:
    """Return the shape at which the 95% quantile is `ratio` times the 5% quantile; the ratio decreases in shape."""
    lower_log_odds, upper_log_odds = constant(-UPPER_END_LOG_ODDS), constant(UPPER_END_LOG_ODDS)
    shape = build_bisection(
        lambda a: ratio * quantile(a, lower_log_odds) - quantile(a, upper_log_odds),
        constant(MIN_SHAPE),
        constant(MAX_SHAPE),
    )
    assert shape is not None
    return shape


def _solve_gamma(low: Node, high: Node) -> Distribution:
    shape = _solve_shape(gamma_quantile, high / low)
    return Gamma(shape, gamma_quantile(shape, UPPER_END_LOG_ODDS) / high)


def _solve_inverse_gamma(low: Node, high: Node) -> Distribution:
    shape = _solve_shape(gamma_quantile, high / low)
    return InverseGamma(shape, gamma_quantile(shape, UPPER_END_LOG_ODDS) * low)


def _solve_half_student(low: Node, high: Node) -> Distribution:
    if (high / low).bounds[1] <= _HALF_NORMAL_RATIO:
        raise ModelError(
            "between= is too narrow: HalfStudentT needs an upper bound over 31.3 times the lower",
            fix="Use LogNormal or Gamma.",
        )
    df = _solve_shape(lambda df, log_odds: student_abs_isf(df, -log_odds), high / low)
    return HalfStudentT(df, high / student_abs_isf(df, constant(-UPPER_END_LOG_ODDS)))


def _solve_newton(
    family: type[Distribution],
    build_residuals: Callable[[Node, Node], list[Node]],
    first_guess: Node,
    second_guess: Node,
) -> Array:
    """Return the two positive parameters at which both residuals are zero, by Newton's method on their logs."""
    name = family.name
    if first_guess.scalar_value is None or second_guess.scalar_value is None:
        raise ModelError(
            f"between= of {name} needs two constant numbers", fix="Write the numbers, or give mean= and sd=."
        )
    placeholders = [make_placeholder(("between", i)) for i in range(2)]
    interpreter = Interpreter(build_residuals(*placeholders), placeholders)
    log_parameters = np.log([first_guess.scalar_value, second_guess.scalar_value])
    perturbations = FINITE_DIFFERENCE_STEP * np.eye(2, 3, 1).reshape(2, 1, 3, 1)
    with np.errstate(all="ignore"):
        for _ in range(MAX_NEWTON_ITERATIONS):
            residuals = np.array(
                [
                    residual.ravel()
                    for residual in interpreter(np.exp(log_parameters.reshape(2, 1, 1, 1) + perturbations))
                ]
            )
            jacobian = (residuals[:, 1:] - residuals[:, :1]) / FINITE_DIFFERENCE_STEP
            if not np.isfinite(jacobian).all():
                break
            step = np.linalg.lstsq(jacobian, residuals[:, 0], rcond=JACOBIAN_RCOND)[0]
            log_parameters = log_parameters - step / max(1.0, np.abs(step).max())
            if np.abs(residuals[:, 0]).max() < RESIDUAL_ATOL:
                return np.exp(log_parameters)
    raise ModelError(f"no {name} has that central 90%", fix="Widen between=, or give the parameters themselves.")


def _solve_beta(low: Node, high: Node) -> Distribution:
    """Match the quantiles on the logit scale, starting from a normal approximation."""
    logit_low, logit_high = logit(low), logit(high)
    location, scale = _solve_normal(logit_low, logit_high)

    def build_residuals(a: Node, b: Node) -> list[Node]:
        lower_quantile, upper_quantile = (
            beta_quantile(a, b, -UPPER_END_LOG_ODDS),
            beta_quantile(a, b, UPPER_END_LOG_ODDS),
        )
        return [
            lower_quantile + upper_quantile - logit_low - logit_high,
            log((upper_quantile - lower_quantile) / (logit_high - logit_low)),
        ]

    concentration = 1 / scale**2 + 0.5 / scale
    return Beta(
        *_solve_newton(Beta, build_residuals, concentration * (1 + exp(location)), concentration * (1 + exp(-location)))
    )


def _solve_negative_binomial(low: Node, high: Node) -> Distribution:
    """Match the quantiles with a continuity correction, interpolating the cdf by the incomplete beta function."""

    def build_residuals(mean: Node, dispersion: Node) -> list[Node]:
        logit_p = log(dispersion / mean)
        return [
            log_beta_cdf(dispersion, endpoint + 0.5, logit_p)
            - log_beta_cdf(endpoint + 0.5, dispersion, -logit_p)
            - log_odds
            for endpoint, log_odds in ((low, -UPPER_END_LOG_ODDS), (high, UPPER_END_LOG_ODDS))
        ]

    scale = _solve_normal(log(low + 0.5), log(high + 0.5))[1]
    return NegativeBinomial(
        *_solve_newton(NegativeBinomial, build_residuals, 0.5 * sqrt(low * high) + (low + high) / 4, scale**-2)
    )


_REAL_BOUNDS, _POSITIVE_BOUNDS = (-math.inf, math.inf), (0.0, math.inf)
# For each family: its solver, and the open interval in which both quantiles must lie.
INTERVAL_SOLVERS: dict[type[Distribution], tuple[IntervalSolver, tuple[float, float]]] = {
    Normal: (lambda low, high: Normal(*_solve_normal(low, high)), _REAL_BOUNDS),
    LogNormal: (lambda low, high: LogNormal(*_solve_normal(log(low), log(high))), _POSITIVE_BOUNDS),
    Uniform: (lambda low, high: Uniform(*_solve_uniform(low, high)), _REAL_BOUNDS),
    LogUniform: (lambda low, high: LogUniform(*map(exp, _solve_uniform(log(low), log(high)))), _POSITIVE_BOUNDS),
    DiscreteUniform: (_solve_discrete_uniform, _REAL_BOUNDS),
    Weibull: (_solve_weibull, _POSITIVE_BOUNDS),
    Pareto: (_solve_pareto, _POSITIVE_BOUNDS),
    Gamma: (_solve_gamma, _POSITIVE_BOUNDS),
    InverseGamma: (_solve_inverse_gamma, _POSITIVE_BOUNDS),
    HalfStudentT: (_solve_half_student, _POSITIVE_BOUNDS),
    Beta: (_solve_beta, (0.0, 1.0)),
    NegativeBinomial: (_solve_negative_binomial, (-0.5, math.inf)),
    **{family: (_make_location_scale_solver(family), _REAL_BOUNDS) for family in (Cauchy, Laplace, Logistic, Gumbel)},
}


def build_from_interval(family: type[Distribution], between: Node) -> Distribution:
    """Return the member of `family` whose 5% and 95% quantiles are the two elements of `between`."""
    name = family.name
    if between.shape != (2,):
        raise ModelError(f"between= of {name} must be a list of two numbers", fix="Write between=[low, high].")
    solve, (lower_limit, upper_limit) = INTERVAL_SOLVERS[family]
    low, high = list_elements(between)
    if low.bounds[0] >= high.bounds[1]:
        raise ModelError(
            f"between= of {name} must have its lower bound below its upper bound", fix="Write [low, high]."
        )
    if low.bounds[1] <= lower_limit or high.bounds[0] >= upper_limit:
        requirement = (
            "be finite" if lower_limit == -math.inf else "lie between 0 and 1" if upper_limit == 1 else "be positive"
        )
        raise ModelError(f"the ends in between= of {name} must {requirement}", fix="They are the 5% and 95% quantiles.")
    return solve(low, high)
