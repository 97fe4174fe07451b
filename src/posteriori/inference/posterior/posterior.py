"""The core posterior and its queries. Users hold the facade `api.posterior.Posterior`, which documents each query."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from posteriori.compiler.graph.node import Node, substitute
from posteriori.compiler.graph.plates import Plate
from posteriori.errors import DataError, InferenceError, ModelError, ResourceErrorGuard, WeightedLatentError
from posteriori.inference.engines.dispatch import solve_batch
from posteriori.inference.posterior.fit_checks import TruncatedSumError, check_priors
from posteriori.inference.posterior.fit_inputs import DataReport, FitInputs
from posteriori.inference.posterior.fitting import Planner, run_plan
from posteriori.inference.posterior.plan import Plan, PlanOptions
from posteriori.inference.queries.estimate import attach_error, combine_methods
from posteriori.inference.queries.marginal import Marginal, label_outcomes, validate_draw_count
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.input_keys import GroupingFactor
from posteriori.modeling.binding.repeated_rows import can_repeat_rows, repeat_rows
from posteriori.modeling.notation.parser import parse_expression
from posteriori.modeling.notation.symbol_table import ROW, find_names
from posteriori.modeling.problem.problem import Variable, VariableKind
from posteriori.modeling.state_space.simulation import build_generative_form
from posteriori.modeling.translation.translator import Translator
from posteriori.modeling.translation.validator import Validator
from posteriori.options import Settings, TimeLimit
from posteriori.utils.arrays import Array

# The maximum number of marginals that one posterior caches.
MAX_CACHED_MARGINALS = 256


class Query(NamedTuple):
    """A translated expression. It depends only on the plan and the schema of any new rows, so it is cached."""

    node: Node
    predictive_variables: tuple[Variable, ...]
    validator: Validator
    outcomes: tuple[str, ...] | None
    factors: Mapping[Plate | None, GroupingFactor]


class PosteriorMarginal(Marginal):
    """A marginal that records the posterior and the query that produced it."""

    prior_source: tuple[Planner, Binding] | None = None  # the inputs from which a plot computes the prior
    query_source: tuple[Posterior, str, Binding | None] | None = None  # the posterior, the query and the new rows


def fit_posterior(
    planner: Planner, binding: Binding, plan_options: PlanOptions, settings: Settings, data_report: DataReport
) -> FittedPosterior:
    """Fit one data set. If the fit fails but produces points, the error's `attempt` is the unreliable posterior."""
    binding.unused_names = data_report.unused_names
    with np.errstate(all="ignore"), ResourceErrorGuard():
        with TimeLimit(settings.time_limit, "the analysis of the model"):
            plan, binding = planner.get_unbatched_plan(binding, plan_options)
            check_priors(plan)
        if binding.has_rows:
            binding.detach()
        if plan.compiled.reduced.truncated_sums:
            from posteriori.inference.posterior.count_windows import run_with_count_windows

            plan, batches, errors = run_with_count_windows(planner, plan, binding, settings)
        else:
            batches, errors = run_plan(plan, binding, settings)
    error = errors.get(0)
    if isinstance(error, TruncatedSumError):
        raise error
    states = [batch.state for batch in batches if batch.state.points.point_blocks]
    if error:
        if isinstance(error, InferenceError) and states and not np.isneginf(states[-1].points.solution.log_mass[0]):
            error.attempt = FittedPosterior(planner, plan, binding, states[-1], data_report)
        raise error
    return FittedPosterior(planner, plan, binding, states[-1], data_report)


class Posterior(ABC):
    """The posterior of one data set, or of a batch of groups.

    A subclass supplies `fit_inputs` and `state`. It may compute either on first use, so that an update costs no more
    than reading its rows.
    """

    @property
    @abstractmethod
    def fit_inputs(self) -> FitInputs:
        """The model, data and options that define this posterior."""

    @property
    @abstractmethod
    def state(self) -> PosteriorState:
        """The result of the fit, from which all queries are answered."""

    @property
    def is_fitted(self) -> bool:
        """Whether `state` is known to be available without running a fit."""
        return False

    @property
    def is_batch(self) -> bool:
        """Whether results have a leading axis of groups."""
        return False

    @property
    def planner(self) -> Planner:
        return self.fit_inputs.planner

    @property
    def plan(self) -> Plan:
        return self.fit_inputs.plan

    @property
    def plan_options(self) -> PlanOptions:
        return self.fit_inputs.plan.options

    @property
    def binding(self) -> Binding:
        return self.fit_inputs.binding

    @property
    def settings(self) -> Settings:
        return self.fit_inputs.settings

    @property
    def data_report(self) -> DataReport:
        return self.fit_inputs.data_report

    @cached_property
    def _marginals(self) -> dict[str, PosteriorMarginal]:
        return {}

    def copy_without_marginals(self) -> Posterior:
        """Return a shallow copy with an empty cache. A marginal refers to this copy, which avoids a reference cycle."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self), _marginals={})
        return duplicate

    def unwrap_batch(self, values: Array) -> Any:
        """Return `values`, of shape (batch_size,), for a batch, and its only element otherwise."""
        return values if self.is_batch else values[0].item()

    # Properties of the fit

    @property
    def method(self) -> Any:
        return self.unwrap_batch(self.state.points.solution.method)

    @cached_property
    def error(self) -> Any:
        bound = self.state.points.error_bound
        for node in self.state.reduced.back_substitutions:  # these are solved exactly, so only rounding limits them
            if node.bounds[0] == -np.inf and not node.plate:
                rounding_errors = Marginal(self.state, node, "", None, None).rounding_error
                bound = np.fmax(bound, np.reshape(rounding_errors, (len(bound), -1)).max(1))
        return self.unwrap_batch(bound)

    @property
    def is_reliable(self) -> bool:
        return not self.state.warning_prefix

    @property
    def steps(self) -> list[str]:
        return [*self.state.reduced.steps, *self.state.points.solution.notes]

    @property
    def unknowns(self) -> list[str]:
        parsed_model, values, layouts = self.planner.parsed_model, self.plan.translator.values, self.binding.layouts
        return [
            name
            for name in parsed_model.statements
            if name in values and name not in layouts and name in parsed_model.stochastic_names
        ]

    @property
    def derived_names(self) -> list[str]:
        parsed_model, values = self.planner.parsed_model, self.plan.translator.values
        return [
            name
            for name in parsed_model.statements
            if name in values and values[name].placeholders and name not in parsed_model.stochastic_names
        ]

    @property
    def observed(self) -> dict[str, tuple[int, int]]:
        return self.binding.count_values_by_name(self.planner.parsed_model.statements)

    @property
    def inputs(self) -> dict[str, Any]:
        statements = self.planner.parsed_model.statements
        return {
            name: column.shape or column.copy_values().item()
            for name, column in self.binding.columns.items()
            if name not in statements
        }

    @property
    def keeps_rows(self) -> bool:
        return self.binding.has_rows

    @property
    def fixed_inputs(self) -> set[str]:
        """The inputs to the priors of the variables that all rows share. Later rows cannot change them."""
        parsed_model, translator = self.planner.parsed_model, self.plan.translator

        def is_shared(name: str) -> bool:
            statement = parsed_model.statements[name]
            if name in parsed_model.outcome_names or statement.kind != "~":
                return False
            is_per_row = translator.values[name].plate and name not in translator.factors
            return not is_per_row and not any(axis.value == ROW for axis in statement.axes)

        ancestors = parsed_model.find_ancestors(filter(is_shared, self.unknowns))
        return {name for name in ancestors if name in self.binding.layouts and name not in parsed_model.index_columns}

    # Queries

    def _translate_query(self, text: str, new_rows: Binding | None) -> Query:
        plan = self.plan
        expression = parse_expression(text)
        fitted = plan.translator.copy_with_binding(self.binding)
        translator: Translator = fitted
        if new_rows:
            from posteriori.modeling.translation.prediction import Predictor

            translator = Predictor(fitted, new_rows)
        if new_rows is None and expression.kind == "name" and expression.value in self.observed:
            fix = f'For a new value of it, use predict("{expression.value}", new).'
            raise ModelError(f"{expression.value} is observed, so it has no posterior", fix=fix)
        node = translator.translate_query(expression)
        checks = fitted.checks[len(plan.translator.checks) :] + (translator.checks if new_rows else [])
        variables = fitted.variables[len(plan.translator.variables) :] + (translator.variables if new_rows else [])
        validator = Validator(checks, [*plan.translator.variables, *variables], plan.constraints)
        outcomes = translator.get_outcome_labels(node)
        variables, definitions = build_generative_form(variables)
        node = substitute(node, definitions) if definitions else node
        return Query(node, tuple(variables), validator, outcomes, dict((new_rows or self.binding).factors))

    @cached_property
    def _repeated_rows_posterior(self) -> Posterior:
        """The same posterior, fitted with repeated rows in place of frequency weights."""
        binding = repeat_rows(self.binding)
        return fit_posterior(self.planner, binding, self.plan_options, self.state.settings, self.data_report)

    def build_marginal(self, text: str, new_rows: Binding | None = None) -> PosteriorMarginal:
        """Return the marginal of the expression `text`, for the fitted rows or predictively for `new_rows`."""
        try:
            return self._build_marginal(text, new_rows)
        except WeightedLatentError:
            if new_rows or not can_repeat_rows(self.binding, self.planner.parsed_model):
                raise
        return self._repeated_rows_posterior.build_marginal(text)

    def _build_marginal(self, text: str, new_rows: Binding | None) -> PosteriorMarginal:
        fitted_rows = self.binding
        binding = new_rows or fitted_rows
        with np.errstate(all="ignore"):
            query: Query = self.plan.query_cache.get_or_build(
                (text, new_rows and new_rows.signature),
                [fitted_rows, binding],
                lambda: self._translate_query(text, new_rows),
            )
            fitted_rows.require_rows(query.node)
            binding.factors |= query.factors
            data = self.state.data if new_rows is None else new_rows.data
            state = self.state.add_predictive_variables(query.predictive_variables, data)
            for batch_index, error in query.validator.find_errors(binding, state.data).items():
                state.record_error(batch_index, error)
        factor = fitted_rows.factors.get(query.node.plate)
        marginal = PosteriorMarginal(state, query.node, text, query.outcomes, factor and fitted_rows.get_levels(factor))
        marginal.prior_source = None if new_rows else (self.planner, fitted_rows)
        marginal.query_source = self.copy_without_marginals(), text, new_rows
        return marginal

    def __getitem__(self, expression: str) -> PosteriorMarginal:
        if not isinstance(expression, str):
            raise ModelError(
                f'a posterior is indexed by the text of an expression, as in post["theta"], not by {expression!r}'
            )
        if expression not in self._marginals:
            if len(self._marginals) >= MAX_CACHED_MARGINALS:
                self._marginals.clear()
            self._marginals[expression] = self.build_marginal(self.quote_name(expression))
        return self._marginals[expression]

    def quote_name(self, text: str) -> str:
        """Return `text` in backticks if it is a name of the model that needs them, and otherwise unchanged."""
        return self.planner.parsed_model.quote_name(text)

    def prob(self, condition: str) -> Any:
        return self[condition].probability()

    def cov(self, a: str, b: str) -> Any:
        """Return the covariance by the polarization identity: (Var(a + r b) - Var(a - r b)) / (4 r)."""
        marginals = self[a], self[b]
        sd_a, sd_b = (np.asarray(marginal.std()) for marginal in marginals)
        with np.errstate(all="ignore"):
            # r is the power of 2 nearest to the ratio of the sds, so that unequal scales cause no cancellation.
            ratio = float(2.0 ** np.round(np.nan_to_num(np.median(np.log2(sd_a / sd_b)), posinf=0, neginf=0)))
            sum_variance, difference_variance = (
                self[f"({self.quote_name(a)}) {sign} {ratio!r} * ({self.quote_name(b)})"].var() for sign in "+-"
            )
            return attach_error(
                (sum_variance - difference_variance) / (4 * ratio),
                (sum_variance.error + difference_variance.error) / (4 * ratio),
                combine_methods(sum_variance.method, difference_variance.method),
            )

    def _get_reported_nodes(self) -> dict[str, Node]:
        """Return the latent and derived variables by name, without per-row ones if the rows were not kept."""
        values, names = self.plan.translator.values, {*self.unknowns, *self.derived_names}
        return {
            name: values[name]
            for name in self.planner.parsed_model.statements
            if name in names and (self.keeps_rows or not values[name].plate)
        }

    def map(self) -> dict[str, Any]:
        translator = self.plan.translator
        for variable in translator.variables:
            if variable.kind is VariableKind.MIXTURE_INDICATOR:
                raise InferenceError(
                    f"{variable.mixture_name} has both a point mass and a density, which cannot be compared",
                    fix=f'Use post["{variable.mixture_name}"].pmf(value) or its median.',
                )
        compiled, state = self.plan.get_mode_problem(self.binding), self.state
        maximized_nodes = {*compiled.reduced.back_substitutions}
        maximized_nodes.update(variable.node for variable in compiled.reduced.problem.variables)
        nodes = {
            name: node for name, node in self._get_reported_nodes().items() if node.placeholders <= maximized_nodes
        }
        from posteriori.inference.posterior.joint_mode import find_joint_mode

        values = find_joint_mode(compiled, state.data, state.settings, list(nodes.values()))[0]
        mode = {}
        for (name, node), value in zip(nodes.items(), values):
            value[~state.valid_mask] = np.nan
            value = value if node.plate else value[:, 0]
            if not self.is_batch:
                value = value[0] if value.ndim > 1 else value.item()
            mode[name] = label_outcomes(value, translator.labels.get(node))
        return mode

    @cached_property
    def log_evidence_with_error(self) -> tuple[Array, Array]:
        """The log marginal likelihood and its absolute error, each of shape (batch_size,)."""
        variables = self.plan.translator.variables
        if improper_names := [variable.name for variable in variables if not variable.distribution.is_proper]:
            raise InferenceError(
                f"there is no evidence under an improper prior: that of {', '.join(improper_names)} is flat, so its "
                "normalizing constant is arbitrary",
                fix="Give every unknown a proper prior.",
            )
        state = self.state
        with np.errstate(all="ignore"):
            log_evidence, error = state.points.solution.compute_log_evidence()
            if self.planner.parsed_model.requirements:
                problem = self.plan.get_constrained_prior(self.binding)
                try:
                    prior = solve_batch(problem, state.data, state.settings)
                except DataError:
                    if self.keeps_rows:
                        raise
                    cause = "the evidence needs the fitted rows, because require applies to each, and none were kept"
                    raise DataError(cause, fix="Fit the rows again, or save the posterior with rows=True.") from None
                for batch_index in prior.failures:
                    state.record_error(batch_index, prior.make_error(batch_index))
                log_normalizer, normalizer_error = prior.compute_log_evidence()
                log_evidence, error = log_evidence - log_normalizer, error + normalizer_error
        return np.where(state.valid_mask, log_evidence, np.nan), error

    @property
    def log_evidence(self) -> Any:
        return self.unwrap_batch(self.log_evidence_with_error[0])

    @property
    def log_evidence_error(self) -> Any:
        return self.unwrap_batch(self.log_evidence_with_error[1])

    def predict(self, expression: str, new: Any = None, **constants: Any) -> PosteriorMarginal:
        text = self.quote_name(expression)
        queried_names = find_names(parse_expression(text))
        from posteriori.modeling.binding.prediction import bind_prediction_data

        new_rows = bind_prediction_data(
            self.planner.parsed_model, self.binding, self.state.data, new, constants, queried_names, self.fixed_inputs
        )
        return self.build_marginal(text, new_rows)

    def sample(self, n: int, seed: int | None = None) -> dict[str, Array]:
        nodes, labels = self._get_reported_nodes(), self.plan.translator.labels
        draws = self.state.sample(list(nodes.values()), validate_draw_count(n), seed)
        return {name: label_outcomes(values, labels.get(node)) for (name, node), values in zip(nodes.items(), draws)}

    # New posteriors

    def given(self, condition: str) -> Posterior:
        self.prob(condition)  # raises if the text is not a valid condition
        plan_options = self.plan.options._replace(conditions=(*self.plan.options.conditions, condition))
        return fit_posterior(self.planner, self.binding, plan_options, self.state.settings, self.data_report)

    def try_buffer_row(self, more: Any, constants: dict[str, Any]) -> Posterior | None:
        """Return the updated posterior if the update is one row that can be buffered, and otherwise None."""
        return None

    def flush_rows(self) -> Posterior:
        """Return an equal posterior that has no buffered rows."""
        return self


class FittedPosterior(Posterior):
    """A posterior whose fit has run."""

    def __init__(
        self, planner: Planner, plan: Plan, binding: Binding, state: PosteriorState, data_report: DataReport
    ) -> None:
        self._fit_inputs, self._state = FitInputs(planner, plan, binding, state.settings, data_report), state

    @property
    def fit_inputs(self) -> FitInputs:
        return self._fit_inputs

    @property
    def state(self) -> PosteriorState:
        return self._state

    @property
    def is_fitted(self) -> bool:
        return True

    @property
    def is_batch(self) -> bool:
        return self._state.failures is not None
