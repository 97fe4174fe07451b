"""Posterior predictive checks (Gelman, Meng and Stern, 1996).

Test statistics of the data are compared with those of replicated data, giving posterior predictive p-values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from posteriori.analysis.checking.draws import CHUNK_ELEMENTS, JointDraws, count_elements
from posteriori.analysis.checking.pointwise import build_pointwise_log_density
from posteriori.analysis.checking.rows import expand_counted_rows, resolve_observed_name, restore_rows
from posteriori.compiler.graph.array_ops import broadcast
from posteriori.compiler.graph.node import Node, infer_plate, substitute, walk_graph
from posteriori.distributions import Bernoulli, Censored
from posteriori.errors import DataError, ModelError, PosterioriError
from posteriori.inference.posterior.posterior import Posterior
from posteriori.modeling.binding.input_keys import COLUMN_KINDS, get_input_kind
from posteriori.modeling.problem.observation import Observation
from posteriori.modeling.problem.problem import Variable, make_variable
from posteriori.utils.arrays import Array

# Maximum number of replicated data sets; trades the accuracy of the p-values against run time.
MAX_REPLICATE_COUNT = 4000
# Minimum number of replicated data sets, enough to resolve a p-value of MISFIT_TAIL_PROBABILITY.
MIN_REPLICATE_COUNT = 400
# Maximum number of values over all replicated data sets, unless MIN_REPLICATE_COUNT requires more.
REPLICATED_ELEMENT_BUDGET = 20_000_000
MAX_RETAINED_ELEMENTS = 1_000_000  # replicated values that the result keeps for plots
# One-sided p-value below which a statistic is a misfit; small because several statistics are tested together.
MISFIT_TAIL_PROBABILITY = 0.005
WORST_ROW_STATISTIC = "worst row"

StatisticFunction = Callable[[Array], Array]  # (replicate_count, row_count) -> (replicate_count,)
# Relative tolerance within which a replicated statistic equals the observed one; allows for rounding error.
TIE_RTOL = 1e-13


class PredictiveStatistic(NamedTuple):
    """One test statistic, compared with its posterior predictive distribution.

    `below` and `above` are the posterior predictive p-values: the probabilities that a replicate's value is at most,
    and at least, the observed one. If no replicate is as extreme, the p-value is an upper bound and not 0.
    """

    observed: float
    lower: float  # with `upper`, the central 95% interval of the replicated statistic
    median: float
    upper: float
    below: float
    above: float
    error: float  # 95% bound on the Monte Carlo error of `below` and `above`

    @property
    def tail_probability(self) -> float:
        """The posterior predictive tail probability of the observed statistic."""
        return min(self.below, self.above)


@dataclass(frozen=True, repr=False, eq=False)
class PredictiveCheck:
    """The result of a posterior predictive check of the observed variable `name`."""

    name: str
    statistics: dict[str, PredictiveStatistic]
    replicate_count: int
    observed: Array  # shape (row_count, *element_shape); NaN where missing
    replicated_values: Array  # a subset of the replicates, stacked along a new first axis
    # Statistics that describe the data completely: the proportions of named outcomes, or the values of a single row.
    exhaustive_statistics: tuple[str, ...] = ()

    def __getitem__(self, statistic: str) -> PredictiveStatistic:
        if statistic not in self.statistics:
            raise PosterioriError(f"{statistic!r} was not checked", fix=f"There are: {', '.join(self.statistics)}.")
        return self.statistics[statistic]

    @property
    def misfits(self) -> list[str]:
        """The statistics that the model does not reproduce."""
        return [
            name for name, statistic in self.statistics.items() if statistic.tail_probability < MISFIT_TAIL_PROBABILITY
        ]


def build_replicate(posterior: Posterior, name: str) -> tuple[Node, list[Variable], Observation]:
    """Build a replicate of the observed variable `name` at the fitted rows.

    Return its node, the random variables that it adds, and the original observation.
    """
    translator = posterior.plan.translator.copy_with_binding(posterior.binding)
    statement = posterior.planner.parsed_model.statements[name]
    observation = next(observation for observation in translator.observations if observation.name == name)
    if statement.kind == "~" and observation.distribution:
        if isinstance(observation.distribution, Censored):
            fix = "Use loo(), which supports censored rows."
            raise ModelError(f"{name} is censored, and the model does not define the censoring of a replicate", fix=fix)
        new_variables = [
            make_variable(
                name, ("replicate", name), observation.distribution, observation.value.plate, observation.value.shape
            )
        ]
        return new_variables[0].node, new_variables, observation
    variable_count = len(translator.variables)
    with translator.enter_statement(statement):
        node = translator.translate_expression(statement.expression)
    new_variables = []
    substitutions = dict[Node, Node]()
    for variable in translator.variables[variable_count:]:
        distribution = variable.distribution.substitute(substitutions)
        new_variables.append(
            make_variable(
                variable.name, ("replicate", variable.node.attr), distribution, variable.node.plate, variable.node.shape
            )
        )
        substitutions[variable.node] = new_variables[-1].node
    if not new_variables or any(
        get_input_kind(subexpression) in COLUMN_KINDS and subexpression.attr.name == name
        for subexpression in walk_graph([node])
    ):
        fix = f"Write the noise term in its definition, as in {name} = mu + Normal(0, sd) or {name} ~ Normal(mu, sd)."
        raise ModelError(f"{name} has no noise term, so a replicate would equal the data", fix=fix)
    return substitute(node, substitutions), new_variables, observation


def _compute_skewness(x: Array) -> Array:
    deviations = x - x.mean(1, keepdims=True)
    squares = deviations * deviations
    return np.nan_to_num((squares * deviations).mean(1) / squares.mean(1) ** 1.5)


def _make_proportion_statistic(code: int) -> StatisticFunction:
    return lambda x: (x == code).mean(1)


def _choose_default_statistics(values: Array, observation: Observation) -> dict[str, StatisticFunction]:
    """Return the default test statistics for the non-missing `values` of one element, keyed by name."""
    distribution = observation.distribution
    if distribution and distribution.labels:
        return {f"share of {label}": _make_proportion_statistic(code) for code, label in enumerate(distribution.labels)}
    if len(values) == 1:
        return {"value": lambda x: x[:, 0]}
    statistics: dict[str, StatisticFunction] = {"mean": lambda x: x.mean(1)}
    if isinstance(distribution, Bernoulli):
        return statistics
    statistics |= {"sd": lambda x: x.std(1, ddof=1)} | ({"skewness": _compute_skewness} if len(values) > 2 else {})
    statistics |= {"min": lambda x: x.min(1), "max": lambda x: x.max(1)}
    return statistics | (
        {"share of zeros": _make_proportion_statistic(0)}
        if (values == 0).any() or (distribution and distribution.is_discrete)
        else {}
    )


def _wrap_custom_statistic(label: str, function: Callable[[Array], float]) -> StatisticFunction:
    """Vectorize a user's statistic over replicates, and validate its results."""

    def compute_statistic(replicates: Array) -> Array:
        values = np.array([function(replicate.copy()) for replicate in replicates])
        if values.ndim != 1 or values.dtype.kind not in "biuf" or np.isnan(values).any():
            fix = "Make it return a scalar other than NaN for any array of values."
            raise PosterioriError(f"the statistic {label} did not return a number", fix=fix)
        return values.astype(float)

    return compute_statistic


def _compute_predictive_statistic(observed: Array, replicated: Array, posterior_error: float) -> PredictiveStatistic:
    """Compute the p-values of a statistic. `observed` is one value, or one value per replicate."""
    replicate_count = len(replicated)
    is_tied = np.isclose(replicated, observed, rtol=TIE_RTOL, atol=0)
    below, above = (
        float((is_more_extreme | is_tied).sum() + 1) / (replicate_count + 1)
        for is_more_extreme in (replicated < observed, replicated > observed)
    )
    variance = max(below * (1 - below), above * (1 - above))
    error = math.sqrt(variance) * (2 / math.sqrt(replicate_count) + posterior_error) + 2 / replicate_count
    lower, median, upper = np.quantile(replicated, [0.025, 0.5, 0.975], method="inverted_cdf").tolist()
    return PredictiveStatistic(float(np.median(observed)), lower, median, upper, below, above, error)


def _iterate_statistics(
    observed: Array, observation: Observation, custom_statistics: Mapping[str, Callable[[Array], float]]
) -> Iterator[tuple[str, StatisticFunction, tuple[Any, ...]]]:
    """Yield each statistic's name, its function, and the index that selects its input from the replicates."""
    for element_index in np.ndindex(observed.shape[1:]):
        row_indices = np.flatnonzero(~np.isnan(observed[:, *element_index]))
        selection = (slice(None), row_indices if len(row_indices) < len(observed) else slice(None), *element_index)
        for label, statistic_function in (
            _choose_default_statistics(observed[row_indices, *element_index], observation).items()
            if len(row_indices)
            else ()
        ):
            yield _format_statistic_name(label, element_index), statistic_function, selection
    present_rows = np.flatnonzero(~np.isnan(observed.reshape(len(observed), -1)).all(1))
    for label, function in custom_statistics.items():
        yield str(label), _wrap_custom_statistic(label, function), (slice(None), present_rows)


def _format_statistic_name(label: str, element_index: tuple[int, ...]) -> str:
    return label + (str(list(element_index)) if element_index else "")


def _find_exhaustive_statistics(observed: Array, observation: Observation) -> tuple[str, ...]:
    """Return the names of the default statistics of elements that have named outcomes or a single value."""
    has_named_outcomes = bool(observation.distribution and observation.distribution.labels)
    names: list[str] = []
    for element_index in np.ndindex(observed.shape[1:]):
        values = observed[:, *element_index]
        values = values[~np.isnan(values)]
        if len(values) == 1 or (len(values) and has_named_outcomes):
            names += [
                _format_statistic_name(label, element_index)
                for label in _choose_default_statistics(values, observation)
            ]
    return tuple(names)


def get_observed_values(posterior: Posterior, observation: Observation) -> Array:
    """Return the data with shape (row_count, *element_shape), named outcomes as codes and missing values as NaN."""
    if observation.distribution and (observation.distribution.labels or observation.distribution.event_shape):
        value, weight = posterior.state.data.evaluate_all([observation.value, observation.weight])
        return np.moveaxis(np.where(weight > 0, value, np.nan)[..., 0, 0], -1, 0)
    return np.array(posterior.binding.columns[observation.name].numbers, ndmin=1)


def run_predictive_check(posterior: Posterior, name: str | None, data: Any, custom_statistics: Any) -> PredictiveCheck:
    """Run a posterior predictive check of `name` with the default statistics and `custom_statistics`."""
    name = resolve_observed_name(posterior, name)
    custom_statistics = {} if custom_statistics is None else custom_statistics
    if not isinstance(custom_statistics, Mapping) or not all(map(callable, custom_statistics.values())):
        raise PosterioriError("statistics must map names to functions", fix='Write statistics={"median": np.median}.')
    posterior = expand_counted_rows(restore_rows(posterior, data, f'post.check("{name}", data)'))
    with np.errstate(all="ignore"):
        node, new_variables, observation = build_replicate(posterior, name)
        observed = get_observed_values(posterior, observation)
        state = posterior.state.add_predictive_variables(new_variables, posterior.state.data)
        if (missing_mask := np.isnan(observed)).all():
            raise DataError(f"every value of {name} is missing, so there is nothing to check")
        node = broadcast(node, infer_plate(node, observation.value), node.shape)
        functions = {
            label: (statistic_function, selection)
            for label, statistic_function, selection in _iterate_statistics(observed, observation, custom_statistics)
        }
        # The minimum pointwise log density detects a regression outlier that lies within the range of the response.
        has_worst_row = (
            len(observed) > 1
            and observation.distribution
            and node is new_variables[0].node
            and WORST_ROW_STATISTIC not in functions
        )
        log_densities = (
            [build_pointwise_log_density(observation), build_pointwise_log_density(observation._replace(value=node))]
            if has_worst_row
            else []
        )
        replicate_count = min(max(REPLICATED_ELEMENT_BUDGET // observed.size, MIN_REPLICATE_COUNT), MAX_REPLICATE_COUNT)
        chunk_size = max(
            CHUNK_ELEMENTS
            // count_elements([node, *(variable.node for variable in state.eliminated_variables)], state.data),
            1,
        )
        replicated_statistics = {label: list[Array]() for label in functions}
        min_log_densities = []
        retained_replicates = list[Array]()
        for start in range(0, replicate_count, chunk_size):
            draws = JointDraws(state, [node], min(chunk_size, replicate_count - start), start)
            values = np.where(missing_mask, np.nan, np.moveaxis(draws.evaluate_node(node), (-1, -2), (0, 1)))
            for label, (statistic_function, selection) in functions.items():
                replicated_statistics[label].append(statistic_function(values[selection]))
            present_rows = ~missing_mask.reshape(len(missing_mask), -1).all(1)
            min_log_densities.append(
                [draws.evaluate_node(log_density)[present_rows].min(0) for log_density in log_densities]
            )
            retained_replicates += [
                replicate.copy()
                for replicate in values[: max(MAX_RETAINED_ELEMENTS // observed.size, 1) - len(retained_replicates)]
            ]
        posterior_error = float(state.points.error_bound[0])
        statistics = {
            label: _compute_predictive_statistic(
                statistic_function(observed[None][selection]),
                np.concatenate(replicated_statistics[label]),
                posterior_error,
            )
            for label, (statistic_function, selection) in functions.items()
        }
        if log_densities:
            observed_minima, replicated = np.concatenate(min_log_densities, 1)
            statistics[WORST_ROW_STATISTIC] = _compute_predictive_statistic(
                observed_minima, replicated, posterior_error
            )
    exhaustive = _find_exhaustive_statistics(observed, observation)
    return PredictiveCheck(name, statistics, replicate_count, observed, np.array(retained_replicates), exhaustive)
