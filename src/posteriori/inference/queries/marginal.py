"""The public interface to the marginal posterior of one expression, modeled on a frozen SciPy distribution."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from posteriori.compiler.graph.array_ops import remove_element_axes
from posteriori.compiler.graph.node import Node
from posteriori.compiler.graph.plates import Scope
from posteriori.distributions.custom_density import Density
from posteriori.errors import ModelError, PosterioriError, ResourceErrorGuard, find_closest_name
from posteriori.inference.queries.estimate import Estimate, attach_error, combine_methods
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.inference.queries.scalar_marginal import ScalarMarginal
from posteriori.modeling.problem.conditions import is_indicator
from posteriori.utils.arrays import Array, FloatOrArray, OutcomeOrArray
from posteriori.utils.lazy_import import LazyModule
from posteriori.utils.validation import validate_probability

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from posteriori.inference.queries import highest_density, quantiles, scipy_methods
else:
    highest_density = LazyModule("posteriori.inference.queries.highest_density")
    quantiles = LazyModule("posteriori.inference.queries.quantiles")
    scipy_methods = LazyModule("posteriori.inference.queries.scipy_methods")

# The maximum number of draws per call, which takes 800 MB for each scalar.
MAX_DRAW_COUNT = 100_000_000
# The smallest magnitude displayed in fixed-point format, as six significant digits would show at most two decimals.
MIN_FIXED_POINT_VALUE = 1e3
# The largest magnitude displayed in fixed-point format: about the limit up to which a double represents every integer.
MAX_FIXED_POINT_VALUE = 1e15
# The maximum number of array elements that are displayed in full. A longer array is abbreviated.
MAX_DISPLAYED_ELEMENTS = 8

ScalarQuery = Callable[[ScalarMarginal, Array], Estimate | Array]


def _format_values(values: Any) -> str:
    """Format numbers with six significant digits, or large ones with all their integer digits and three decimals."""

    def format_value(value: Any) -> str:
        return (
            f"{value:.3f}".rstrip("0").rstrip(".")
            if MIN_FIXED_POINT_VALUE <= abs(value) < MAX_FIXED_POINT_VALUE
            else f"{value:.6g}"
        )

    return np.array2string(
        np.asarray(values), separator=", ", threshold=MAX_DISPLAYED_ELEMENTS, formatter={"all": format_value}
    )


def validate_draw_count(n: Any) -> int:
    if isinstance(n, bool) or not isinstance(n, int | np.integer) or not 0 < n <= MAX_DRAW_COUNT:
        raise PosterioriError(f"the number of draws is {n!r}, but it must be an integer from 1 to {MAX_DRAW_COUNT:,}")
    return int(n)


class MarginalBase:
    """The methods of a marginal distribution.

    Results are floats for a scalar expression, and otherwise arrays of `shape`. Arguments broadcast against that shape,
    as for a frozen SciPy distribution. Each result has the attributes `error`, an absolute 95% bound of the same shape,
    and `method`.
    """

    text: str
    shape: tuple[int, ...]
    outcomes: tuple[str, ...] | None  # the names of the values 0, 1, ..., if they have any
    is_discrete: bool

    def apply_to_scalars(self, query: Callable[[ScalarMarginal, Array], Array], arguments: Array) -> Array:
        """Apply `query` to each scalar marginal. `arguments` and the result have shape (count, *shape). @private

        `query` maps an array (count, row_count, batch_size) to one that may have a different count.
        """
        raise NotImplementedError

    def _apply_query(self, query: ScalarQuery, arguments: Array) -> tuple[Array, Array | None, str | None]:
        """Return the values of `query` with shape (count, *shape), and their errors and method if it gives any."""
        methods: list[str] = []

        def stack_values_and_errors(scalar: ScalarMarginal, x: Array) -> Array:
            result = query(scalar, x)
            if not isinstance(result, Estimate):
                return result.reshape(-1, *scalar.shape)
            methods.append(result.method)
            return np.concatenate([field.reshape(-1, *scalar.shape) for field in result[:2]])

        with np.errstate(all="ignore"), ResourceErrorGuard():
            stacked = self.apply_to_scalars(stack_values_and_errors, arguments)
        if not methods:
            return stacked, None, None
        return stacked[: len(stacked) // 2], stacked[len(stacked) // 2 :], combine_methods(*methods)

    def _evaluate(self, query: Callable[[ScalarMarginal], Estimate | Array]) -> Any:
        """Apply a query without arguments, and return one result or a tuple of results."""
        values, errors, method = self._apply_query(lambda scalar, _: query(scalar), np.zeros((0, *self.shape)))
        if errors is None:
            results = [value if self.shape else float(value) for value in values]
        else:
            results = [attach_error(value, error, method) for value, error in zip(values, errors)]
        return results[0] if len(results) == 1 else tuple(results)

    def evaluate_at(self, query: ScalarQuery, x: Any) -> Any:
        """Apply `query` at the user's argument `x`, after broadcasting it against `shape`. @private"""
        try:
            arguments = np.asarray(self._encode_outcomes(x), dtype=float)
            shape = np.broadcast_shapes(arguments.shape, self.shape)
            arguments = np.broadcast_to(arguments, shape).reshape(
                math.prod(shape[: len(shape) - len(self.shape)]), *self.shape
            )
        except (TypeError, ValueError):
            raise PosterioriError(
                f"{x!r} is not a number, or numbers that fit the shape {self.shape} of {self.text}"
            ) from None
        if not arguments.size:
            return attach_error(np.zeros(shape), 0.0, combine_methods())
        values, errors, method = self._apply_query(query, arguments)
        if errors is None:
            return values.reshape(shape) if shape else values.item()
        return attach_error(values.reshape(shape), errors.reshape(shape), method)

    def _encode_outcomes(self, x: Any) -> Any:
        """Replace the names of outcomes in `x` by their integer codes."""
        if isinstance(x, list | tuple) and self.outcomes:
            return list(map(self._encode_outcomes, x))
        if not isinstance(x, str) or not self.outcomes:
            return x
        if x not in self.outcomes:
            closest_name = find_closest_name(x, self.outcomes)
            fix = f"Did you mean {closest_name}?" if closest_name else f"They are: {', '.join(self.outcomes)}."
            raise ModelError(f"{x!r} is not an outcome of {self.text}", fix=fix)
        return self.outcomes.index(x)

    def mean(self) -> FloatOrArray:
        """Return the mean, which is infinite or NaN where it does not exist."""
        return self._evaluate(ScalarMarginal.estimate_mean)

    def var(self) -> FloatOrArray:
        """Return the variance, which is infinite or NaN where it does not exist."""
        return self._evaluate(ScalarMarginal.estimate_variance)

    def std(self) -> FloatOrArray:
        """Return the standard deviation, which is infinite or NaN where it does not exist."""
        return self._evaluate(ScalarMarginal.estimate_sd)

    @property
    def error(self) -> FloatOrArray:
        """A bound on the error of the mean and the sd, in sds.

        It can exceed the error of the fit, because an expression may require a less accurate method.
        """
        return self._evaluate(lambda scalar: scalar.error)

    @property
    def excludes_negligible_divergence(self) -> Any:
        """Whether the mean or the sd is finite only because a region of negligible probability is left out."""
        return self._evaluate(lambda scalar: scalar.moments.excludes_negligible_divergence) > 0

    def median(self) -> FloatOrArray:
        """Return the median."""
        return self.ppf(0.5)

    def mode(self) -> OutcomeOrArray:
        """Return the mode of this marginal, which in general differs from the corresponding value at the joint mode."""
        return label_outcomes(self._evaluate(highest_density.find_marginal_mode), self.outcomes)

    def pdf(self, x: ArrayLike) -> FloatOrArray:
        """Return the probability density.

        Parameters
        ----------
        x : array_like
            Values, which broadcast against `shape`.

        Returns
        -------
        float or ndarray

        Raises
        ------
        PosterioriError
            If the expression is discrete.
        """
        if self.is_discrete:
            raise PosterioriError(f"{self.text} is discrete, so it has no density", fix="Use pmf.")
        return self.evaluate_at(ScalarMarginal.estimate_density, x)

    def pmf(self, x: ArrayLike) -> FloatOrArray:
        """Return the probability of exactly `x`, which for a continuous expression is zero except at a point mass.

        Parameters
        ----------
        x : array_like
            Values, which broadcast against `shape`.

        Returns
        -------
        float or ndarray
        """
        return self.evaluate_at(ScalarMarginal.estimate_pmf, x)

    def cdf(self, x: ArrayLike) -> FloatOrArray:
        """Return the probability of a value less than or equal to `x`.

        Parameters
        ----------
        x : array_like
            Values, which broadcast against `shape`.

        Returns
        -------
        float or ndarray
        """
        return self.evaluate_at(lambda scalar, values: scalar.estimate_tail(values, False), x)

    def sf(self, x: ArrayLike) -> FloatOrArray:
        """Return the probability of a value greater than `x`, with relative accuracy where it is small.

        Parameters
        ----------
        x : array_like
            Values, which broadcast against `shape`.

        Returns
        -------
        float or ndarray
        """
        return self.evaluate_at(lambda scalar, values: scalar.estimate_tail(values, True), x)

    def ppf(self, q: ArrayLike) -> FloatOrArray:
        """Return the quantile function, the inverse of `cdf`.

        Parameters
        ----------
        q : array_like
            Probabilities between 0 and 1, which broadcast against `shape`.

        Returns
        -------
        float or ndarray
        """

        def compute_quantile(scalar: ScalarMarginal, p: Array) -> Estimate:
            if not ((p >= 0) & (p <= 1)).all():
                raise PosterioriError(f"{q!r} is not a probability between 0 and 1", fix="Write 95% as 0.95.")
            return quantiles.estimate_quantiles(scalar, p)

        return self.evaluate_at(compute_quantile, q)

    def interval(self, mass: float = 0.95) -> tuple[FloatOrArray, FloatOrArray]:
        """Return the equal-tailed credible interval.

        Parameters
        ----------
        mass : float
            The probability to enclose, strictly between 0 and 1.

        Returns
        -------
        lower, upper : float or ndarray
        """
        tail = (1 - validate_probability(mass, "the mass of an interval")) / 2
        return self._evaluate(
            lambda scalar: quantiles.estimate_quantiles(scalar, np.array([tail, 1 - tail])[:, None, None])
        )

    def hdi(self, mass: float = 0.95) -> tuple[FloatOrArray, FloatOrArray]:
        """Return the shortest credible interval (the highest-density interval).

        Parameters
        ----------
        mass : float
            The probability to enclose, strictly between 0 and 1.

        Returns
        -------
        lower, upper : float or ndarray
        """
        probability = validate_probability(mass, "the mass of an interval")
        return self._evaluate(lambda scalar: highest_density.find_shortest_interval(scalar, probability))

    # Further methods of a frozen SciPy distribution

    def sample(self, n: int, seed: int | None = None) -> Array:
        """Return `n` draws along a new first axis."""
        raise NotImplementedError

    def rvs(
        self,
        size: int | Sequence[int] | None = None,
        random_state: int | np.random.Generator | np.random.RandomState | None = None,
    ) -> OutcomeOrArray:
        """Return random draws, with the conventions of SciPy.

        Parameters
        ----------
        size : int or sequence of int, optional
            The shape of the result, which must end in `shape`.
        random_state : int, Generator or RandomState, optional
            The source of randomness. By default each call returns different draws.

        Returns
        -------
        float or ndarray
        """
        return scipy_methods.draw_variates(self.sample, self.shape, size, random_state)

    def logpdf(self, x: ArrayLike) -> FloatOrArray:
        """Return the log of `pdf(x)`."""
        if self.is_discrete:
            raise PosterioriError(f"{self.text} is discrete, so it has no density", fix="Use logpmf.")
        return self.evaluate_at(lambda scalar, values: scipy_methods.compute_log_probability(scalar, values, "pdf"), x)

    def logpmf(self, x: ArrayLike) -> FloatOrArray:
        """Return the log of `pmf(x)`."""
        return self.evaluate_at(lambda scalar, values: scipy_methods.compute_log_probability(scalar, values, "pmf"), x)

    def logcdf(self, x: ArrayLike) -> FloatOrArray:
        """Return the log of `cdf(x)`."""
        return self.evaluate_at(lambda scalar, values: scipy_methods.compute_log_probability(scalar, values, "cdf"), x)

    def logsf(self, x: ArrayLike) -> FloatOrArray:
        """Return the log of `sf(x)`."""
        return self.evaluate_at(lambda scalar, values: scipy_methods.compute_log_probability(scalar, values, "sf"), x)

    def isf(self, q: ArrayLike) -> FloatOrArray:
        """Return the inverse of `sf`, which remains accurate for very small `q`.

        Parameters
        ----------
        q : array_like
            Probabilities between 0 and 1, which broadcast against `shape`.

        Returns
        -------
        float or ndarray
        """
        return self.evaluate_at(scipy_methods.compute_upper_quantile, q)

    def support(self) -> tuple[FloatOrArray, FloatOrArray]:
        """Return lower and upper bounds that contain all the probability. They may not be tight."""
        return self._evaluate(lambda scalar: Estimate.from_exact(scipy_methods.compute_support(scalar)))

    def moment(self, order: int) -> FloatOrArray:
        """Return a raw moment, the mean of a power of the expression.

        Parameters
        ----------
        order : int
            The power, which must not be negative.

        Returns
        -------
        float or ndarray
        """
        return self._evaluate(lambda scalar: scipy_methods.compute_raw_moment(scalar, order))

    def stats(self, moments: str = "mv") -> FloatOrArray | tuple[FloatOrArray, ...]:
        """Return any of the mean, variance, skewness and excess kurtosis, in that order.

        Parameters
        ----------
        moments : str
            The first letters of the statistics: any of m, v, s and k.

        Returns
        -------
        float, ndarray or tuple
        """
        return self._evaluate(lambda scalar: scipy_methods.compute_stats(scalar, moments))

    def entropy(self) -> FloatOrArray:
        """Return the entropy in nats, which is the differential entropy for a continuous expression."""
        return self._evaluate(scipy_methods.compute_entropy)

    def expect(
        self,
        func: Callable[[Any], Any] | None = None,
        lb: float | None = None,
        ub: float | None = None,
        conditional: bool = False,
    ) -> FloatOrArray:
        """Return the expectation of a function over an interval.

        Parameters
        ----------
        func : callable, optional
            A function composed of NumPy operations. The default is the identity.
        lb, ub : float, optional
            The inclusive bounds of the interval. By default it is unbounded.
        conditional : bool
            Whether to divide by the probability of the interval.

        Returns
        -------
        float or ndarray
        """
        return self._evaluate(scipy_methods.build_expectation_query(func, lb, ub, conditional))


def label_outcomes(values: Any, outcomes: Sequence[str] | None) -> Any:
    """Replace integer codes by the names in `outcomes`, and NaN by None. Without `outcomes`, return `values`."""
    if not outcomes:
        return values
    labeled = np.array([*outcomes, None], dtype=object)[np.nan_to_num(np.asarray(values), nan=-1).astype(np.intp), ...]
    return labeled if labeled.ndim else labeled.item()


class Marginal(MarginalBase):
    """The marginal posterior of an expression, as returned by `posterior[text]`.

    `labels` names the levels along the first axis of the expression, if any. A batch of fits adds a leading axis.
    """

    def __init__(
        self,
        state: PosteriorState,
        node: Node,
        text: str,
        outcomes: tuple[str, ...] | None,
        labels: Sequence[Any] | None,
    ) -> None:
        self.state = state
        self.node = node
        self.text = text
        self.outcomes = outcomes
        self.labels = labels
        self.element_shape = ((state.data.plate_lengths[node.plate],) if node.plate else ()) + node.shape
        self.shape = ((state.batch_size,) if state.failures is not None else ()) + self.element_shape
        self.scalar_marginals = [ScalarMarginal(state, element, text) for element in remove_element_axes(node)]
        self._is_checked = False

    @property
    def is_discrete(self) -> bool:  # type: ignore[override]
        """Whether the expression has a discrete distribution."""
        return all(scalar.is_discrete for scalar in self.scalar_marginals)

    def apply_to_scalars(self, query: Callable[[ScalarMarginal, Array], Array], arguments: Array) -> Array:
        row_count, batch_size = self.scalar_marginals[0].shape
        with self.state.limit_time(self.text):
            if not self._is_checked:
                for scalar in self.scalar_marginals:
                    scalar.check_domain()
                self._is_checked = True
            arguments_by_element = arguments.reshape(
                len(arguments), batch_size, row_count, len(self.scalar_marginals)
            ).transpose(3, 0, 2, 1)
            results = np.stack(
                [
                    query(scalar, element_arguments)
                    for scalar, element_arguments in zip(self.scalar_marginals, arguments_by_element)
                ]
            )
        if self.state.failures:
            results[..., list(self.state.failures)] = np.nan
        return results.transpose(1, 3, 2, 0).reshape(results.shape[1], *self.shape) + 0.0  # turns -0.0 into 0.0

    def probability(self) -> FloatOrArray:
        """Return the probability that the expression, a condition, is true.

        Returns
        -------
        float or ndarray

        Raises
        ------
        ModelError
            If the expression is not a condition.
        """
        if not is_indicator(self.node) and not (
            self.node.bounds[0] >= 0 and self.node.bounds[1] <= 1 and self.scalar_marginals[0].is_integer
        ):
            raise ModelError(
                f"{self.text} is a quantity, not a condition",
                fix=f'Compare it with something, as in "{self.text} > 0".',
            )
        return self._evaluate(ScalarMarginal.estimate_probability)

    @property
    def rounding_error(self) -> Any:
        """The floating-point resolution of the mean, in sds."""
        return self._evaluate(lambda scalar: scalar.rounding_error)

    @property
    def is_group_specific(self) -> bool:
        """Whether the expression has one value for each fitted row or level."""
        return self.node.plate is not None and self.node.plate.scope is Scope.FITTED

    def regions(self, mass: float = 0.95) -> list[tuple[float, float]] | list[list[tuple[float, float]]]:
        """Return the highest-density region, which may consist of several intervals.

        Parameters
        ----------
        mass : float
            The probability to enclose, strictly between 0 and 1.

        Returns
        -------
        list
            The (lower, upper) pairs, or for a vector one such list for each element.

        Raises
        ------
        PosterioriError
            If the posterior is a batch of groups.
        """
        probability = validate_probability(mass, "the mass of a region")
        if self.state.failures is not None:
            raise PosterioriError("regions are found for one group at a time", fix="Use .group(label) first.")
        with np.errstate(all="ignore"), self.state.limit_time(self.text):
            if not self.shape:
                return highest_density.find_highest_density_regions(self.scalar_marginals[0], probability)
            return [
                highest_density.find_highest_density_regions(scalar.select_rows(row, row + 1), probability)
                for row in range(self.scalar_marginals[0].shape[0])
                for scalar in self.scalar_marginals
            ]

    def sample(self, n: int, seed: int | None = None) -> Array:
        """Return random draws from the marginal.

        Parameters
        ----------
        n : int
            The number of draws.
        seed : int, optional
            The random seed. The default is the seed of the fit.

        Returns
        -------
        ndarray
            An array of shape (n, *shape).
        """
        return label_outcomes(self.state.sample([self.node], validate_draw_count(n), seed)[0], self.outcomes)

    @property
    def family(self) -> str | None:
        """The closed form, such as `Beta(a=8, b=4)`, or None if there is none."""
        distribution = self.scalar_marginals[0].closed_form if len(self.scalar_marginals) == 1 else None
        if distribution is None or distribution.inner_distributions or isinstance(distribution, Density):
            return None
        values = [
            np.squeeze(np.moveaxis(value, -3, 0))
            for value in self.state.data.evaluate_all(list(distribution.parameters.values()))
        ]
        formatted_values = map(_format_values, values)
        arguments = ", ".join(f"{name}={text}" for name, text in zip(distribution.parameters, formatted_values))
        return f"{distribution.name}({arguments})"

    def __repr__(self) -> str:
        prefix = self.state.warning_prefix
        if family := self.family:
            return f"{prefix}{self.text} ~ {family}"
        mean, sd = _format_values(self.mean()), _format_values(self.std())
        return f"{prefix}{self.text}: mean {mean}, sd {sd}"
