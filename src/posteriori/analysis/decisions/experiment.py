"""The definition of an experiment (a target and the data to be observed), and the sampling model of its data.

A data set is one row of an array, in which the flattened values of the given variables are concatenated.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from posteriori.analysis.decisions.hypothetical_data import ROW_COUNT_NAME, HypotheticalBinding, TranslatorFactory
from posteriori.analysis.decisions.sampling_distributions import SufficientStatisticModel, find_sufficient_statistics
from posteriori.compiler.graph.analysis import classify_linearity
from posteriori.compiler.graph.array_ops import broadcast
from posteriori.compiler.graph.node import Bounds, Node, walk_graph
from posteriori.compiler.graph.plates import is_row_plate
from posteriori.compiler.runtime.data_bounds import propagate_bounds
from posteriori.data import read
from posteriori.errors import DataError, InferenceError, ModelError, PosterioriError, validate_seed
from posteriori.inference.posterior.estimate import validate_row_count
from posteriori.inference.posterior.fitting import Planner, run_plan
from posteriori.inference.posterior.plan import Plan, PlanOptions
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.inference.queries.rewrites import find_required_variables
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.columns import BoundColumn, make_missing_name_error, select_columns
from posteriori.modeling.binding.prediction import make_columns
from posteriori.modeling.notation.parser import parse_expression
from posteriori.modeling.notation.symbol_table import find_names
from posteriori.modeling.translation.translator import Translator
from posteriori.options import Settings
from posteriori.utils.arrays import Array

BatchFailures = dict[int, PosterioriError]  # by the index of the data set
# Number of data values per chunk when data sets are validated and reduced to statistics; bounds memory.
CHUNK_ELEMENTS = 1 << 18


def build_experiment(planner: Planner, target: Any, given: Any, options: Mapping[str, Any]) -> Experiment:
    """Validate the user's `target`, `given` and `options` (rows, data and seed), and return the experiment."""
    parsed_model = planner.parsed_model
    names = [given] if isinstance(given, str) else given
    for name in options:
        if name not in ("rows", "data", "seed"):
            raise PosterioriError(f"{name} is not an option", fix="They are rows, data and seed; constants go in data.")
    if not isinstance(target, str):
        raise ModelError(f"the target must be a name or a formula as text, not {target!r}")
    if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str) for name in names):
        raise ModelError(f"given is {given!r}, but it must be the name of a variable, or a list of names")
    seed = validate_seed(options.get("seed"))
    columns = select_columns(
        parsed_model, read(options.get("data")), (), {}, False, requires_observations=False
    ).columns
    for name in names:
        if name not in parsed_model.random_names:
            raise make_missing_name_error(
                name, parsed_model.random_names, f"{name} is not a random variable of the model, so it cannot be given"
            )
        if name in columns or names.count(name) > 1 or name == target:
            raise DataError(f"{name} is given twice, or is the target too", fix="List it once, and only in given.")
    for column in columns.values():
        column.detach()
    return Experiment(planner, target, tuple(names), validate_row_count(options.get("rows", 1)), columns, seed)


class Experiment:
    """A target expression, the `given` variables from which it is inferred, and the number of rows to be observed."""

    def __init__(
        self,
        planner: Planner,
        target: str,
        given: tuple[str, ...],
        rows: int,
        columns: dict[str, BoundColumn],
        seed: int,
    ) -> None:
        self.planner = planner
        self.target = target
        self.given = given
        self.columns = columns
        self.seed = seed
        self.parsed_model = parsed_model = planner.parsed_model
        self.target_expression = parse_expression(parsed_model.quote_name(target))
        if parsed_model.has_noise(self.target_expression):
            raise ModelError(f"{target} contains a distribution", fix="Give it a name in the model, and use the name.")
        self._single_row_translator = translator = Translator(parsed_model, Binding(columns))
        with np.errstate(all="ignore"):
            translator.define_names(given)
            if not translator.translate_query(self.target_expression).placeholders:
                raise ModelError(f"{target} depends on no unknown, so there is nothing to infer")
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.row_count = rows
        self.row_names = frozenset(name for name in given if rows > 1 or translator.values[name].plate)
        self.has_fixed_rows = any(translator.values[name].plate for name in given)
        for name in given:
            plate = translator.values[name].plate
            shape = translator.values[name].shape
            length = translator.binding.data.plate_lengths[plate] if plate else rows
            if plate and not is_row_plate(plate):
                raise ModelError(
                    f"{name} has one value per level, so it cannot be given",
                    fix="Give a variable that has one value per row.",
                )
            if rows not in (1, length):
                raise DataError(
                    f"rows is {rows}, but {name} follows {translator.describe_plate(plate) if plate else 'no column'}"
                )
            self.shapes[name] = (length,) * (name in self.row_names) + shape
            self.row_count = max(self.row_count, length)
        self.outcomes = {name: translator.get_outcome_labels(translator.values[name]) for name in given}
        self._sampling_models: dict[bool, SamplingModel] = {}

    def get_reduce_value(self) -> tuple[Any, ...]:
        """Return the constructor and the arguments that rebuild this experiment."""
        rows = 1 if self.has_fixed_rows else self.row_count
        return Experiment, (self.planner, self.target, self.given, rows, self.columns, self.seed)

    def get_latent_shape(self, name: str) -> tuple[int, ...] | None:
        """Return the shape of a latent variable that can be fixed, or None if it has one value per row."""
        self._single_row_translator.define_names([name])
        node = self._single_row_translator.values[name]
        if node.plate and not is_row_plate(node.plate):
            raise ModelError(
                f"{name} has one value per level, so it cannot be fixed", fix="Fix the parameters of its prior instead."
            )
        return None if node.plate else node.shape

    def replace_row_count(self, rows: Any) -> Experiment:
        """Return the same experiment with `rows` rows."""
        if validate_row_count(rows) == self.row_count:
            return self
        if self.has_fixed_rows:
            raise DataError(f"the columns in data set the number of rows at {self.row_count}", fix="Use scalars.")
        return Experiment(self.planner, self.target, self.given, rows, self.columns, self.seed)

    @cached_property
    def statistic_model(self) -> SufficientStatisticModel | None:
        """The equivalent model of sufficient statistics, or None unless every given variable has them."""
        parsed_model = self.parsed_model
        translator = self._single_row_translator
        if self.row_count == 1 or self.has_fixed_rows or self.is_sequential or not self._are_free_of_requirements():
            return None
        dependencies = [
            dependency for name in parsed_model.statements for dependency in parsed_model.dependencies[name]
        ]
        used_names = parsed_model.find_ancestors([*dependencies, *find_names(self.target_expression)])
        statistics = {
            name: None if name in used_names else find_sufficient_statistics(translator, name) for name in self.given
        }
        if not all(statistics.values()):
            return None
        return SufficientStatisticModel(
            self.planner,
            {name: variable_statistics for name, variable_statistics in statistics.items() if variable_statistics},
            self.row_count,
        )

    @cached_property
    def is_sequential(self) -> bool:
        """Whether the model or the target refers to an earlier row through `prev`."""
        return bool(self.parsed_model.find_calls(["prev"]) or self.target_expression.find_calls(["prev"]))

    def _are_free_of_requirements(self) -> bool:
        """Return True if no `require` statement depends on a given variable."""
        names = (name for requirement in self.parsed_model.requirements for name in find_names(requirement.expression))
        return self.parsed_model.find_ancestors(names).isdisjoint(self.given)

    def get_sampling_model(
        self, use_statistics: bool = False, fixed_values: Mapping[str, Any] | None = None
    ) -> SamplingModel:
        """Return the sampling model, of the sufficient statistics if `use_statistics` is set and they exist."""
        use_statistics = use_statistics and self.statistic_model is not None
        if fixed_values:
            return SamplingModel(self, use_statistics, fixed_values)
        if use_statistics not in self._sampling_models:
            self._sampling_models[use_statistics] = SamplingModel(self, use_statistics, {})
        return self._sampling_models[use_statistics]


# Multiplier of the user's seed; exceeds the number of random streams, so that different seeds share no stream.
SEED_STRIDE = 100_003


class SamplingModel:
    """The joint distribution of the target and the data (or their statistics), with some latent variables fixed.

    It is translated twice: with the data observed, for posteriors, and with the data latent, for simulation.
    """

    def __init__(self, experiment: Experiment, use_statistics: bool, fixed_values: Mapping[str, Any]) -> None:
        self.experiment = experiment
        self.uses_statistics = use_statistics
        self.fixed_values = fixed_values
        parsed_model = experiment.parsed_model
        self.statistic_model = statistic_model = experiment.statistic_model if use_statistics else None
        self._planner = statistic_model.planner if statistic_model else experiment.planner
        self.shapes = dict.fromkeys(statistic_model.formulas, ()) if statistic_model else experiment.shapes
        self.row_names = frozenset() if use_statistics else experiment.row_names
        self.offsets = np.cumsum([0, *map(math.prod, self.shapes.values())])
        self.dataset_size = int(self.offsets[-1])
        self.constants = experiment.columns | make_columns(
            {**fixed_values, **({ROW_COUNT_NAME: experiment.row_count} if use_statistics else {})}
        )
        self._template_columns = make_columns({name: np.zeros(shape) for name, shape in self.shapes.items()})
        latent_names = parsed_model.stochastic_names - set(self.constants)
        fixed_random_names = [name for name in fixed_values if parsed_model.statements[name].kind == "~"]
        fixed_names = frozenset(
            name
            for name in fixed_random_names
            if latent_names.isdisjoint(parsed_model.find_ancestors(parsed_model.dependencies[name], fixed_values))
        )
        statistic_distributions = tuple(statistic_model.distributions_by_offset.items()) if statistic_model else ()
        self._posterior_factory = TranslatorFactory(frozenset(), fixed_names, statistic_distributions)
        self._prior_factory = TranslatorFactory(self.row_names, fixed_names, statistic_distributions)

    # The data as observed values

    def make_binding(self, datasets: Array) -> HypotheticalBinding:
        """Bind `datasets`, of shape (dataset_count, dataset_size), as a batch of observed values."""
        column_ranges = zip(self.shapes.items(), self.offsets, self.offsets[1:])
        values = {
            name: datasets[:, start:stop].reshape(len(datasets), *shape) for (name, shape), start, stop in column_ranges
        }
        return HypotheticalBinding(self.constants | self._template_columns, values, len(datasets))

    @cached_property
    def plan(self) -> Plan:
        """The inference plan for the posterior given one data set."""
        return self._planner.get_plan(
            self.make_binding(np.zeros((1, self.dataset_size))), PlanOptions(translator_factory=self._posterior_factory)
        )

    @cached_property
    def posterior_target(self) -> Node:
        """The node of the target in `plan`."""
        return self.plan.translator.copy_with_binding(
            self.make_binding(np.zeros((1, self.dataset_size)))
        ).translate_query(self.experiment.target_expression)

    @cached_property
    def dimension(self) -> int:
        """The number of continuous dimensions that each posterior integrates numerically."""
        plate_lengths = self.make_planned_binding(np.zeros((1, self.dataset_size))).data.plate_lengths
        return sum(
            u.size * (plate_lengths[u.plate] if u.plate else 1) for u in self.plan.compiled.unconstrained.coordinates
        )

    def make_planned_binding(self, datasets: Array) -> HypotheticalBinding:
        """Bind `datasets` with the row names and grouping factors of `plan`, so that the plan can run on them."""
        binding = self.make_binding(datasets)
        binding.row_names = self.plan.row_names
        binding.factors = dict(self.plan.factors)
        return binding

    def evaluate_formula(self, text: str, binding: HypotheticalBinding) -> tuple[Node, Array]:
        """Return the node of a formula in the data, and its values in the graph's array layout."""
        node = Translator(self._planner.parsed_model, binding, fix_observed=True).translate_query(
            parse_expression(text)
        )
        if node.placeholders:
            raise ModelError(
                f"the rule {text} uses unknowns",
                fix=f"A rule is lms, map, median, linear, mle, or a formula in {', '.join(self.shapes)}.",
            )
        return node, binding.data.evaluate(node)

    def compute_statistics(self, datasets: Array) -> Array:
        """Validate full data sets and reduce them to sufficient statistics. Return them unchanged if none are used."""
        if not self.statistic_model:
            return datasets
        full_model = self.experiment.get_sampling_model()
        chunk_size = max(CHUNK_ELEMENTS // datasets.shape[1], 1)
        chunks = []
        for start in range(0, len(datasets), chunk_size):
            chunk = datasets[start : start + chunk_size]
            binding = full_model.make_planned_binding(chunk)
            # In a large batch, a chunk is validated in full only if its extreme values are invalid.
            if len(datasets) <= chunk_size or full_model.find_validation_errors(
                full_model.make_planned_binding(_build_extreme_datasets(chunk, len(self.experiment.given)))
            ):
                raise_first_failure(
                    {
                        start + batch_index: error
                        for batch_index, error in full_model.find_validation_errors(binding).items()
                    },
                    len(datasets),
                )
            chunks.append(
                np.stack(
                    [
                        full_model.evaluate_formula(text, binding)[1].ravel()
                        for text in self.statistic_model.formulas.values()
                    ],
                    1,
                )
            )
        return np.concatenate(chunks)

    def find_validation_errors(self, binding: HypotheticalBinding) -> BatchFailures:
        return self.plan.validator.find_errors(binding, binding.data)

    # The data as latent variables

    def make_prior_binding(self, batch_size: int = 1) -> HypotheticalBinding:
        """Bind the constants, and placeholder columns that only set the number of rows."""
        return HypotheticalBinding(
            self.constants | {name: self._template_columns[name] for name in self.row_names}, {}, batch_size
        )

    @cached_property
    def prior_translator(self) -> Translator:
        """The translation of the model in which the given variables are latent."""
        translator = self._prior_factory(self._planner.parsed_model, self.make_prior_binding())
        translator.define_names(
            [*self.shapes, *(name for name in self.constants if name in translator.parsed_model.statements)]
        )
        return translator

    @cached_property
    def prior_target(self) -> Node:
        """The node of the target in `prior_translator`."""
        return self.prior_translator.translate_query(self.experiment.target_expression)

    @cached_property
    def data_nodes(self) -> list[Node]:
        """The node of each given variable in `prior_translator`, broadcast over its rows."""
        values = self.prior_translator.values
        layouts = self.prior_translator.binding.layouts
        plates = {name: layouts[name].plate for name in self.row_names}
        return [broadcast(values[name], plates.get(name), values[name].shape) for name in self.shapes]

    @cached_property
    def target_shape(self) -> tuple[int, ...]:
        plate = self.prior_target.plate
        return ((self.prior_translator.binding.data.plate_lengths[plate],) if plate else ()) + self.prior_target.shape

    @property
    def labels(self) -> list[Any] | None:
        """The factor levels along the first axis of the target, or None if it has none."""
        factor = self.prior_translator.binding.factors.get(self.prior_target.plate)
        return list(self.prior_translator.binding.get_levels(factor)) if factor else None

    def build_prior_state(self, batch_size: int = 1, tolerance: float | None = None) -> PosteriorState:
        """Return the joint prior of the latent variables and the data, replicated `batch_size` times."""
        improper_names = [
            variable.name for variable in self.prior_translator.variables if not variable.distribution.is_proper
        ]
        if improper_names and not self.prior_translator.observations:
            raise InferenceError(
                f"the prior of {', '.join(improper_names)} is flat, so the expectation over it is undefined",
                fix=f'Give it a proper prior; or, for an estimator, fix it as in at={{"{improper_names[0]}": 1}}.',
            )
        binding = self.make_prior_binding(batch_size)
        settings = Settings(seed=self.experiment.seed)
        partitions, failures = run_plan(
            self._planner.get_plan(binding, PlanOptions(translator_factory=self._prior_factory)), binding, settings
        )
        raise_first_failure(failures, 1)
        state = partitions[-1].state
        state.settings = Settings(tolerance, self.experiment.seed)
        return state

    @cached_property
    def prior_state(self) -> PosteriorState:
        return self.build_prior_state()

    @cached_property
    def prior_log_mass(self) -> float:
        """The log normalizing constant of the prior, including any constraints and data that are already observed."""
        return float(self.prior_state.points.solution.compute_log_evidence()[0][0])

    def simulate_datasets(self, dataset_count: int, stream: int = 0) -> tuple[Array, Array]:
        """Draw data sets (dataset_count, dataset_size) and their targets (dataset_count, target_size) from the prior.

        Each `stream` has its own seed.
        """
        *data_draws, target_draws = self.prior_state.sample(
            [*self.data_nodes, self.prior_target], dataset_count, self.experiment.seed * SEED_STRIDE + stream
        )
        return np.hstack([draws.reshape(dataset_count, -1) for draws in data_draws]), target_draws.reshape(
            dataset_count, -1
        )

    def compute_bounds(self, root: Node) -> Bounds:
        """Return bounds on `root` over the support of the prior, by interval arithmetic on the values of the
        constants.
        """
        distributions = {variable.node: variable.distribution for variable in self.prior_translator.variables}

        def get_placeholder_bounds(node: Node) -> Bounds:
            if node not in distributions:
                return node.bounds
            lower, upper = map(self.compute_bounds, distributions[node].support())
            return lower[0], upper[1]

        low, high = propagate_bounds(root, self.prior_translator.binding.data, get_placeholder_bounds, {})
        return float(np.fmax(low, -np.inf)), float(np.fmin(high, np.inf))  # a NaN bound becomes infinite

    @cached_property
    def is_exchangeable(self) -> bool:
        """Whether the order of the rows carries no information about the target."""
        roots = [
            *self.data_nodes,
            *(node for variable in self.prior_translator.variables for node in variable.distribution.parameter_nodes),
        ]
        is_ordered = any(node.op in ("cumsum_rows", "to_rows", "gather") and node.plate for node in walk_graph(roots))
        is_row_target = any(is_row_plate(node.plate) for node in self.prior_target.placeholders)
        return bool(self.row_names) and not (
            self.experiment.has_fixed_rows or self.experiment.is_sequential or is_ordered or is_row_target
        )

    @cached_property
    def is_gaussian(self) -> bool:
        """Whether the latent variables and the data are jointly normal, which makes every Bayes rule linear."""
        roots = [self.prior_target, *self.data_nodes]
        variables = find_required_variables(roots, self.prior_translator.variables)
        if self.prior_translator.observations or self.experiment.parsed_model.requirements:
            return False
        for variable in variables:
            other_parameters = [node for name, node in variable.distribution.parameters.items() if name != "mean"]
            if not variable.distribution.is_gaussian_or_flat or any(
                parameter.placeholders for parameter in other_parameters
            ):
                return False
            roots += variable.distribution.parameter_nodes
        return all(classify_linearity(roots, [variable.node for variable in variables]).values())


def _build_extreme_datasets(datasets: Array, variable_count: int) -> Array:
    """Return three data sets that are valid only if all of `datasets` are, given identically distributed rows.

    They repeat each variable's minimum, its maximum, and a noninteger value if it has one.
    """
    extremes = [
        (values.min(), values.max(), values.flat[(values != np.floor(values)).argmax()])
        for values in np.hsplit(datasets, variable_count)
    ]
    return np.repeat(np.transpose(extremes), datasets.shape[1] // variable_count, 1)


def raise_first_failure(failures: BatchFailures, dataset_count: int) -> None:
    """Raise the failure of lowest index, if any, and name that index if there are several data sets."""
    if failures:
        batch_index, error = min(failures.items(), key=lambda item: item[0])
        prefix = f"for input {batch_index}, " if dataset_count > 1 else ""
        raise type(error)(prefix + error.cause, at=error.at, fix=error.fix)
