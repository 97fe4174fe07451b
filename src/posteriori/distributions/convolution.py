"""The distribution of a sum of independent variables that has no closed form, as graph operations on a table."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from posteriori.compiler.graph.array_ops import ensure_trailing_axes
from posteriori.compiler.graph.elementwise import add_n, exp, less, multiply_no_nan, sqrt, square, where
from posteriori.compiler.graph.node import (
    Node,
    Operation,
    Shape,
    add_operation,
    constant,
    find_data_subexpressions,
    make_node,
    make_placeholder,
    substitute_all,
)
from posteriori.compiler.graph.traits import SMOOTH
from posteriori.compiler.runtime.program import Interpreter
from posteriori.distributions.base import Distribution, NodeEvaluator
from posteriori.distributions.derived import DerivedDistribution, estimate_location_scale
from posteriori.distributions.family import ZERO, evaluate_parameter
from posteriori.errors import InferenceError
from posteriori.numerics.convolution import (
    ConvolutionError,
    DensityTable,
    Geometry,
    LogDensity,
    MassTable,
    convolve_densities,
    convolve_masses,
)
from posteriori.utils.arrays import Array

# The log odds of the quantiles between which the masses of a term are tabulated. The masses beyond them underflow.
MAX_TABULATED_LOG_ODDS = 740.0
# The log odds of the quantiles of a continuous term: approximately its quartiles, and one in each far tail.
LANDMARK_LOG_ODDS = [-9.0, -1.1, 0.0, 1.1, 9.0]
# The minimum scale of a continuous term, relative to its range. Quartiles can underflow if the density is singular.
MIN_RELATIVE_SCALE = 1e-20
# The maximum number of tabulated masses of one term.
MAX_TERM_MASS_COUNT = 1_000_000
# The number of cached tables. Each batch element has one table, which a quantile search evaluates many times.
TABLE_CACHE_SIZE = 2048
# The step of the central difference for the slope of a log density, relative to the local scale of its table.
SLOPE_RELATIVE_STEP = 1e-4

_SUMMAND = make_placeholder("summand")
TableFunction = Literal["log_density", "slope", "log_cdf", "log_sf"]


class TableRecipe(NamedTuple):
    """The formulas from which the table of a sum is computed, in terms of the placeholders `inputs`.

    Each term has its log density at `_SUMMAND`, followed by its weight, its lower and upper bounds and, if it is
    continuous, its quantiles at `LANDMARK_LOG_ODDS`.
    """

    terms: tuple[tuple[Node, ...], ...]
    counts: tuple[int, ...]
    inputs: tuple[Node, ...]
    is_discrete: bool


def _tabulate_masses(evaluate: Callable[[Array], Array], weight: float, lower: float, upper: float) -> MassTable:
    """Return the masses of the integer `weight` times a variable with the log mass function `evaluate`."""
    if not (upper - lower) * abs(weight) < MAX_TERM_MASS_COUNT:
        raise ConvolutionError(f"a term ranges from {weight * lower:g} to {weight * upper:g}")
    masses = np.zeros(int((upper - lower) * abs(weight)) + 1)
    masses[:: int(weight)] = np.exp(evaluate(np.arange(lower, upper + 1)))
    return MassTable(min(weight * lower, weight * upper), masses)


def _scale_density(evaluate: Callable[[Array], Array], weight: float, *landmarks: float) -> LogDensity:
    """Return the density of `weight` times a variable, given its bounds and its quantiles as `landmarks`."""
    lower, low, first_quartile, median, third_quartile, high, upper = sorted(weight * x for x in landmarks)
    bounds = tuple(bound for bound in (lower, upper) if math.isfinite(bound))
    min_scale = MIN_RELATIVE_SCALE * (high - low)
    if not 0 < min_scale < math.inf:
        raise ConvolutionError(f"nearly all the mass of a term lies between {low:g} and {high:g}")
    center = min(max(median, lower + min_scale), upper - min_scale)
    return LogDensity(
        Geometry(lower, upper, center, max((third_quartile - first_quartile) / 2, min_scale), bounds),
        lambda x: evaluate(x / weight) - math.log(abs(weight)),
    )


@lru_cache(TABLE_CACHE_SIZE)
def _compute_table(recipe: TableRecipe, input_values: tuple[float, ...]) -> MassTable | DensityTable:
    """Convolve the terms of `recipe` for one batch element."""
    values = list(map(np.float64, input_values))

    def bind_term(log_density: Node, *formulas: Node) -> Any:
        interpreter = Interpreter([log_density], [*recipe.inputs, _SUMMAND])

        def evaluate(x: Array) -> Array:
            return np.broadcast_to(interpreter([*values, x.reshape(1, -1, 1)])[0].ravel(), x.size).reshape(x.shape)

        formula_values = [value.item() for value in Interpreter(formulas, recipe.inputs)(values)]
        return (_tabulate_masses if recipe.is_discrete else _scale_density)(evaluate, *formula_values)

    with np.errstate(all="ignore"):
        terms = [(bind_term(*term), count) for term, count in zip(recipe.terms, recipe.counts)]
        return convolve_masses(terms) if recipe.is_discrete else convolve_densities(terms)


def _apply_table(table: MassTable | DensityTable, function: TableFunction, x: Array) -> Array:
    if function == "log_density":
        return table.compute_log_density(x)
    if function != "slope":
        return table.compute_log_tail(x, function == "log_sf")
    assert isinstance(table, DensityTable)
    geometry = table.geometry
    step = SLOPE_RELATIVE_STEP * np.exp(geometry.from_coordinate(geometry.to_coordinate(x))[1])
    step = np.minimum(step, SLOPE_RELATIVE_STEP * (geometry.scale + np.abs(x - geometry.center)))
    return (table.compute_log_density(x + step) - table.compute_log_density(x - step)) / (2 * step)


def _evaluate_lookup(x: Array, *arguments: Any) -> Array:
    """Evaluate a function of the table at `x`. The inputs of the table vary only between batch elements."""
    *inputs, (recipe, function) = arguments
    x = ensure_trailing_axes(np.asarray(x))
    batch_size = max([1, *(np.shape(value)[-1] for value in inputs if np.ndim(value))])
    columns = np.array([np.resize(value, batch_size) for value in inputs]).reshape(-1, batch_size).T
    x = np.broadcast_to(x, np.broadcast_shapes(x.shape, (batch_size,)))
    result = np.full(x.shape, np.nan)
    distinct_columns, column_indices = np.unique(columns, axis=0, return_inverse=True)
    for index, column in enumerate(distinct_columns):
        if np.isnan(column).any():  # this batch element has already failed
            continue
        try:
            table = _compute_table(recipe, tuple(column.tolist()))
        except ConvolutionError as error:
            raise InferenceError(
                f"the distribution of a sum of {sum(recipe.counts)} independent terms could not be computed: {error}",
                fix="Query its mean and sd, or compute it from draws made with sample().",
            ) from None
        selection = column_indices.ravel() == index if len(distinct_columns) > 1 else slice(None)
        with np.errstate(all="ignore"):
            result[..., selection] = _apply_table(table, function, x[..., selection])
    return result


def _make_lookup(x: Node, *arguments: Any) -> Node:
    *inputs, attr = arguments
    return make_node("convolution", (x, *inputs), x.plate, x.shape, attr)


def _pull_back_lookup(result: Node, adjoint: Node, argument_index: int) -> Node:
    recipe, function = result.attr
    if argument_index or recipe.is_discrete:
        return ZERO
    if function == "slope":
        x, *inputs = result.args
        step = SLOPE_RELATIVE_STEP / (sqrt(square(result)) + 1)
        forward_slope, backward_slope = (_make_lookup(x + sign * step, *inputs, result.attr) for sign in (1, -1))
        return multiply_no_nan(adjoint, (forward_slope - backward_slope) / (2 * step))
    if function == "log_density":
        return multiply_no_nan(adjoint, _make_lookup(*result.args, (recipe, "slope")))
    hazard = exp(_make_lookup(*result.args, (recipe, "log_density")) - result)
    return multiply_no_nan(adjoint, hazard if function == "log_cdf" else -hazard)


add_operation("convolution", Operation(_evaluate_lookup, _make_lookup, pullback=_pull_back_lookup, traits=SMOOTH))


class Convolution(DerivedDistribution):
    """The distribution of a weighted sum that has `counts[i]` independent copies of `weights[i] * operands[i]`.

    The parameters are scalars that depend only on the data. The operands are all continuous, or else all discrete with
    integer weights. No weight is zero.
    """

    def __init__(self, operands: Sequence[Distribution], weights: Sequence[Node], counts: Sequence[int]) -> None:
        super().__init__(operands)
        self.weights, self.counts = tuple(weights), tuple(counts)
        self._table_inputs: tuple[TableRecipe, list[Node]] | None = None

    @property
    def is_interpolated(self) -> bool:
        return not self.is_discrete

    @property
    def parameter_nodes(self) -> list[Node]:
        return [*self.weights, *super().parameter_nodes]

    def map_parameters(self, transform: Callable[[Node], Node]) -> Self:
        operands = [operand.map_parameters(transform) for operand in self.operands]
        mapped = type(self)(operands, list(map(transform, self.weights)), self.counts)
        return self if mapped.parameter_nodes == self.parameter_nodes else mapped

    def _list_term_formulas(self, operand: Distribution, weight: Node) -> tuple[Node, ...] | None:
        """Return the formulas of one term of a `TableRecipe`, or None if the operand has no quantile function."""
        if any(node.plate for node in operand.parameter_nodes):
            return None
        lower, upper = operand.support()
        if self.is_discrete and upper.bounds[1] - lower.bounds[0] < MAX_TABULATED_LOG_ODDS:
            return operand.log_density(_SUMMAND), weight, lower, upper
        log_odds = [-MAX_TABULATED_LOG_ODDS, MAX_TABULATED_LOG_ODDS] if self.is_discrete else LANDMARK_LOG_ODDS
        quantiles = [
            quantile
            for value in map(constant, log_odds)
            if (quantile := operand.quantile_from_logit(value) or Distribution.quantile_from_logit(operand, value))
        ]
        bounds = () if self.is_discrete else (lower, upper)
        return (operand.log_density(_SUMMAND), weight, *bounds, *quantiles) if quantiles else None

    def _get_table_inputs(self) -> tuple[TableRecipe, list[Node]] | None:
        """Return the recipe and the data expressions that it reads, or None unless those are all scalars."""
        if self._table_inputs is None:
            counts: Counter[tuple[Node, ...]] = Counter()
            for operand, weight, count in zip(self.operands, self.weights, self.counts):
                if (formulas := self._list_term_formulas(operand, weight)) is None:
                    return None
                counts[formulas] += count
            inputs = find_data_subexpressions([formula for term in counts for formula in term])
            if any(node.plate or node.shape for node in inputs):
                return None
            placeholders = {node: make_placeholder(("table input", index)) for index, node in enumerate(inputs)}
            terms = tuple(tuple(substitute_all(term, placeholders)) for term in counts)
            recipe = TableRecipe(terms, tuple(counts.values()), tuple(placeholders.values()), self.is_discrete)
            self._table_inputs = recipe, inputs
        return self._table_inputs

    def can_tabulate(self) -> bool:
        """Return False if the table has no recipe, or if it has constant inputs and fails its error checks."""
        table_inputs = self._get_table_inputs()
        if table_inputs is None:
            return False
        try:
            return bool(table_inputs[1] or _compute_table(table_inputs[0], ()))
        except ConvolutionError:
            return False

    def _look_up(self, function: TableFunction, x: Node) -> Node:
        table_inputs = self._get_table_inputs()
        assert table_inputs is not None
        return _make_lookup(x, *table_inputs[1], (table_inputs[0], function))

    def _sum_terms(self, values: Sequence[Node | None], power: int = 1) -> Node | None:
        """Return the sum over all copies of `weight ** power * value`, or None if a value is missing."""
        terms = [n * weight**power * value for n, weight, value in zip(self.counts, self.weights, values) if value]
        return add_n(terms) if len(terms) == len(values) else None

    def support(self) -> tuple[Node, Node]:
        supports = [(less(0, weight), *operand.support()) for weight, operand in zip(self.weights, self.operands)]
        lower = self._sum_terms([where(is_positive, low, high) for is_positive, low, high in supports])
        upper = self._sum_terms([where(is_positive, high, low) for is_positive, low, high in supports])
        assert lower and upper
        return lower, upper

    def log_density(self, x: Node) -> Node:
        return self._look_up("log_density", x)

    def build_tail(self, x: Node, upper: bool) -> Node:
        return self._look_up("log_sf" if upper else "log_cdf", x)

    def expectation(self) -> Node | None:
        return self._sum_terms([operand.expectation() for operand in self.operands])

    def variance(self) -> Node | None:
        return self._sum_terms([operand.variance() for operand in self.operands], 2)

    def get_location_scale(self) -> tuple[Node, Node]:
        locations, scales = zip(*map(estimate_location_scale, self.operands))
        location, variance = self._sum_terms(locations), self._sum_terms(list(map(square, scales)), 2)
        assert location and variance
        return location, sqrt(variance)

    def sample(self, rng: np.random.Generator, evaluate_node: NodeEvaluator, size: Shape) -> Array:
        total = np.zeros(size)
        for operand, weight, count in zip(self.operands, self.weights, self.counts):
            for _ in range(count):
                total += evaluate_parameter(weight, evaluate_node) * operand.sample(rng, evaluate_node, size)
        return total
