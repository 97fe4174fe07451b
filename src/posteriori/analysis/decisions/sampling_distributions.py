"""Sufficient statistics and their sampling distributions, which make the cost independent of the number of rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from posteriori.compiler.graph.analysis import extract_affine_form
from posteriori.compiler.graph.elementwise import log, sqrt, square
from posteriori.compiler.graph.node import Node
from posteriori.distributions import (
    Bernoulli,
    Binomial,
    Distribution,
    Exponential,
    Gamma,
    LogNormal,
    Normal,
    Poisson,
    Uniform,
)
from posteriori.distributions.family import POSITIVE, REAL
from posteriori.inference.posterior.fitting import Planner
from posteriori.modeling.notation.parser import Expression, parse_expression
from posteriori.modeling.notation.symbol_table import ROW, ParsedModel
from posteriori.modeling.translation.translator import Translator


class UniformMaximum(Distribution):
    """The distribution of the maximum of `count` independent uniform draws."""

    name = "Greatest"
    domains = {"lower": REAL, "upper": REAL, "count": POSITIVE}
    lower: Node
    upper: Node
    count: Node

    def support(self) -> tuple[Node, Node]:
        return self.lower, self.upper

    def log_density(self, x: Node) -> Node:
        return log(self.count) + (self.count - 1) * log(x - self.lower) - self.count * log(self.upper - self.lower)

    def quantile(self, p: Node) -> Node:
        return self.lower + (self.upper - self.lower) * p ** (1 / self.count)


class StatisticDistribution(NamedTuple):
    """A sufficient statistic for independent rows from `family`, with its sampling distribution."""

    family: type[Distribution]
    known_parameter: str | None  # the parameter that must not depend on a latent variable
    formula: str  # a template in the rows {x} and the value {known} of that parameter
    build_distribution: Callable[[Any, Node], Distribution]  # from the distribution of one row and the row count


STATISTIC_DISTRIBUTIONS = (
    StatisticDistribution(Bernoulli, None, "sum({x})", lambda row, n: Binomial(n, row.p)),
    StatisticDistribution(Binomial, "n", "sum({x})", lambda row, n: Binomial(n * row.n, row.p)),
    StatisticDistribution(Poisson, None, "sum({x})", lambda row, n: Poisson(n * row.rate)),
    StatisticDistribution(Normal, "sd", "mean({x})", lambda row, n: Normal(row.mean, row.sd / sqrt(n))),
    StatisticDistribution(
        Normal, "mean", "mean(({x} - {known})^2)", lambda row, n: Gamma(n / 2, n / (2 * square(row.sd)))
    ),
    StatisticDistribution(
        LogNormal, "sigma", "exp(mean(log({x})))", lambda row, n: LogNormal(row.mu, row.sigma / sqrt(n))
    ),
    StatisticDistribution(Exponential, None, "mean({x})", lambda row, n: Gamma(n, n * row.rate)),
    StatisticDistribution(Gamma, "shape", "mean({x})", lambda row, n: Gamma(n * row.shape, n * row.rate)),
    StatisticDistribution(Uniform, "lower", "max({x})", lambda row, n: UniformMaximum(row.lower, row.upper, n)),
)
# If both parameters are unknown, the mean squared deviation is a second statistic, independent of the first.
# It is zero for equal rows, where its density is zero or infinite, so the formula has a small positive minimum.
DEVIATION_DISTRIBUTIONS = {
    family: StatisticDistribution(family, None, f"max(mean(({x} - mean({x}))^2), 1e-100)", build_distribution)
    for family, x, build_distribution in (
        (Normal, "{x}", lambda row, n: Gamma((n - 1) / 2, n / (2 * square(row.sd)))),
        (LogNormal, "log({x})", lambda row, n: Gamma((n - 1) / 2, n / (2 * square(row.sigma)))),
    )
}


def _build_exponential_minimum(distribution: Any, count: Node) -> Distribution:
    return Exponential(count * distribution.rate)


class VariableStatistics(NamedTuple):
    """The sufficient statistics of one given variable, with the value of the known parameter that they use."""

    call: Expression  # the distribution of a row
    statistic_distributions: tuple[StatisticDistribution, ...]
    known_value: float


def find_sufficient_statistics(translator: Translator, name: str) -> VariableStatistics | None:
    """Return the sufficient statistics of the variable `name`, or None if none are known for its distribution.

    No other statement may use the variable, and `translator` must have translated it for a single row.
    """
    parsed_model = translator.parsed_model
    node = translator.values[name]
    calls = parsed_model.statements[name].expression.find_calls(parsed_model.distributions)
    ancestors = [
        parsed_model.statements[ancestor_name]
        for ancestor_name in parsed_model.find_ancestors(parsed_model.dependencies[name])
        if ancestor_name in parsed_model.stochastic_names
    ]
    has_row_noise = any(
        statement.kind == "=" or any(axis.value == ROW for axis in statement.axes) for statement in ancestors
    )
    if node.shape or len(calls) != 1 or has_row_noise:
        return None
    variable = next(
        (
            candidate
            for candidate in translator.variables
            if candidate.node is node or candidate.call_span == calls[0].span
        ),
        None,
    )
    if variable is None:
        return None
    distribution = variable.distribution
    scale = 1.0
    family = type(distribution)
    candidates = [statistic for statistic in STATISTIC_DISTRIBUTIONS if statistic.family is family]
    if variable.node is not node:  # noise that is added to a formula
        affine_form = extract_affine_form(node, [variable.node])
        if affine_form is None or affine_form.coefficients[0].placeholders:
            return None
        if (
            family is Exponential
            and not distribution.parameters["rate"].placeholders
            and (sign := affine_form.coefficients[0].scalar_value)
        ):
            formula = "min({x})" if sign > 0 else "max({x})"
            return VariableStatistics(
                calls[0], (StatisticDistribution(family, "rate", formula, _build_exponential_minimum),), 0.0
            )
        if family is not Normal:
            return None
        candidates = candidates[:1]
        scale = abs(affine_form.coefficients[0].scalar_value or 0.0)
    for statistic in candidates:
        if not statistic.known_parameter:
            return VariableStatistics(calls[0], (statistic,), 0.0)
        if not distribution.parameters[statistic.known_parameter].placeholders:
            return VariableStatistics(
                calls[0],
                (statistic,),
                translator.binding.data.evaluate(distribution.parameters[statistic.known_parameter]).item(),
            )
    return (
        VariableStatistics(calls[0], (candidates[0], DEVIATION_DISTRIBUTIONS[family]), 0.0)
        if family in DEVIATION_DISTRIBUTIONS and scale == 1
        else None
    )


class SufficientStatisticModel:
    """A model in which each given variable denotes its first statistic, and a second one has an added statement."""

    def __init__(self, planner: Planner, statistics: Mapping[str, VariableStatistics], row_count: int) -> None:
        parsed_model = planner.parsed_model
        text = planner.parsed_model.source
        self.formulas: dict[str, str] = {}  # each statistic as a formula in the rows
        self.distributions_by_offset: dict[int, StatisticDistribution] = {}
        self._aggregate_formulas: dict[tuple[str, str], str] = {}
        for name, (call, (first_statistic, *other_statistics), known_value) in statistics.items():
            x = parsed_model.quote_name(name)
            self.formulas[name] = first_statistic.formula.format(x=x, known=repr(known_value))
            self.distributions_by_offset[call.span.start] = first_statistic
            aggregates = {
                "sum({x})": {"sum": x, "mean": f"({x} / {row_count})"},
                "mean({x})": {"mean": x, "sum": f"({x} * {row_count})"},
                "max({x})": {"max": x},
                "min({x})": {"min": x},
            }.get(first_statistic.formula, {})
            for statistic in other_statistics:
                deviation_name = f"the dispersion of {name}"
                text += f"\n`{deviation_name}` ~ "
                self.formulas[deviation_name] = statistic.formula.format(x=x)
                self.distributions_by_offset[len(text)] = statistic
                text += call.span.text
                if statistic.family is Normal:
                    aggregates["std"] = f"sqrt(`{deviation_name}` * {row_count} / {row_count - 1})"
            self._aggregate_formulas |= {(function, name): formula for function, formula in aggregates.items()}
        if text != parsed_model.source:
            extended_model = ParsedModel(text, parsed_model.distributions, parsed_model.functions)
            extended_model.traced_functions = parsed_model.traced_functions
            planner = Planner(extended_model)
        self.planner = planner

    def rewrite_formula(self, formula: str) -> str | None:
        """Rewrite a formula in the rows as one in the statistics, or return None if it needs the individual rows."""
        text = ""
        offset = 0
        parsed_model = self.planner.parsed_model
        for subexpression in parse_expression(formula).walk():
            if subexpression.span.end <= offset:
                continue
            is_call_on_name = (
                subexpression.kind == "call" and len(subexpression.args) == 1 and subexpression.args[0].kind == "name"
            )
            if is_call_on_name and (
                replacement := self._aggregate_formulas.get((subexpression.value, subexpression.args[0].value))
            ):
                text = text + formula[offset : subexpression.span.start] + replacement
                offset = subexpression.span.end
            elif subexpression.kind == "name" and not parsed_model.find_ancestors([subexpression.value]).isdisjoint(
                self.formulas
            ):
                return None
        return text + formula[offset:]
