"""Binding and translation of a model for hypothetical data, which are either observed or still to be simulated."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from posteriori.analysis.decisions.sampling_distributions import StatisticDistribution
from posteriori.compiler.graph.node import Node, make_data_leaf
from posteriori.compiler.graph.plates import Plate
from posteriori.distributions import Distribution
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.columns import BoundColumn
from posteriori.modeling.binding.input_keys import GroupingFactor, InputKey, InputKind
from posteriori.modeling.notation.parser import Expression, Statement
from posteriori.modeling.notation.symbol_table import ParsedModel, get_outcome_labels
from posteriori.modeling.translation.translator import Translator
from posteriori.utils.arrays import Array

ROW_COUNT_NAME = "the number of rows"  # the key of the constant that holds the sample size


class HypotheticalBinding(Binding):
    """A batch that shares `columns`, except for those in `values`, whose first axis is the batch axis."""

    def __init__(self, columns: Mapping[str, BoundColumn], values: Mapping[str, Array], batch_size: int = 1) -> None:
        super().__init__(columns)
        self.values = values
        self._batch_size = batch_size

    def load_column(self, name: str) -> Array:
        if name not in self.values:
            return super().load_column(name)
        values = self.values[name]
        transposed = values[None] if values.ndim == 1 else np.moveaxis(values, (1, 0), (-2, -1))
        return np.ascontiguousarray(transposed)[..., None, :]

    def load_outcome_codes(self, name: str, outcomes: tuple[str, ...], may_be_blank: bool) -> Array:
        return (
            self.load_column(name) if name in self.values else super().load_outcome_codes(name, outcomes, may_be_blank)
        )


@dataclass(frozen=True)
class TranslatorFactory:
    """A factory for the translator of a plan. It is hashable because it is part of the plan's cache key."""

    simulated_names: frozenset[str] = frozenset()  # variables that stay latent; their columns only set the row count
    fixed_names: frozenset[str] = frozenset()  # variables that are set to their value, whatever their prior
    # The source offsets of the distribution calls that are replaced by the distribution of a statistic.
    statistic_distributions: tuple[tuple[int, StatisticDistribution], ...] = ()

    def __call__(self, parsed_model: ParsedModel, binding: Binding, fix_observed: bool = False) -> Translator:
        return _HypotheticalTranslator(parsed_model, binding, fix_observed, self)


MAX_ROW_COUNT = 1e7  # the upper bound on the sample size that interval arithmetic assumes


class _HypotheticalTranslator(Translator):
    """A translator that simulates, fixes or summarizes the variables that its factory names."""

    def __init__(
        self, parsed_model: ParsedModel, binding: Binding, fix_observed: bool, factory: TranslatorFactory
    ) -> None:
        super().__init__(parsed_model, binding, fix_observed)
        self.factory = factory

    def is_data(self, name: str) -> bool:
        return name not in self.factory.simulated_names and super().is_data(name)

    def translate_statement(self, statement: Statement) -> Node:
        if statement.name in self.factory.fixed_names:
            return self.make_observed_inputs(statement.name, get_outcome_labels(statement.expression))[0]
        return super().translate_statement(statement)

    def translate_axes(self, statement: Statement) -> tuple[Plate | None, GroupingFactor, tuple[int, ...]]:
        plate, factor, shape = super().translate_axes(statement)
        if statement.name in self.factory.simulated_names:
            plate = self.binding.layouts[statement.name].plate
        return plate, factor, shape

    def translate_noise(self, call: Expression) -> Node:
        statement = self.current_statement
        if statement and statement.name in self.factory.simulated_names:
            statement = statement._replace(kind="=")  # the noise is drawn for each row, as it is when observed
        with self.enter_statement(statement):
            return super().translate_noise(call)

    def translate_distribution(self, call: Expression) -> Distribution:
        distribution = super().translate_distribution(call)
        statistic = dict(self.factory.statistic_distributions).get(call.span.start)
        return (
            statistic.build_distribution(
                distribution, make_data_leaf(InputKey(InputKind.COLUMN, ROW_COUNT_NAME), bounds=(1.0, MAX_ROW_COUNT))
            )
            if statistic
            else distribution
        )
