"""The plan: the analysis that depends only on a model and the schema of its data, which a refit reuses."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from posteriori.compiler.graph.analysis import varies_continuously
from posteriori.compiler.graph.elementwise import add_n
from posteriori.compiler.graph.node import Node, walk_graph
from posteriori.compiler.graph.plates import Plate, is_element_plate, is_row_plate
from posteriori.errors import ModelError
from posteriori.inference.elimination.assembly import assemble_problem
from posteriori.inference.elimination.reduced_problem import ReducedProblem
from posteriori.inference.elimination.rule import EliminationContext, TruncationStarts, apply_rules
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.modeling.binding.binding import Binding, GuardedCache
from posteriori.modeling.binding.input_keys import InputKind, get_input_kind
from posteriori.modeling.notation.parser import Expression, parse_expression
from posteriori.modeling.notation.symbol_table import ParsedModel
from posteriori.modeling.problem.conditions import (
    Conjunction,
    cast_to_indicator,
    relax_equalities,
    split_into_disjoint_cases,
)
from posteriori.modeling.problem.problem import Constraint, Variable, VariableKind
from posteriori.modeling.translation.expressions import find_row_columns
from posteriori.modeling.translation.translator import Translator
from posteriori.modeling.translation.validator import Validator

# The reductions over rows whose values on two sets of rows can be merged.
MERGEABLE_OPS = ("sum_rows", "max_rows", "least_squares_factor")
# The maximum number of entries in the query cache of one plan.
MAX_CACHED_QUERIES = 256
# The number of terms with which a sum over a per-row count is first tried.
DEFAULT_TRUNCATION_LENGTH = 32


class PlanOptions(NamedTuple):
    """The options that, together with the schema of the data, determine a plan."""

    conditions: tuple[str, ...] = ()  # the arguments of `given`
    skip_elimination: bool = False  # eliminate no continuous variable
    fix_observed: bool = False  # treat observed variables as constants, as a simulation does
    translator_factory: Callable[[ParsedModel, Binding, bool], Translator] | None = None  # replaces `Translator`
    truncation_length: int = DEFAULT_TRUNCATION_LENGTH  # terms in the sum over a per-row count with a large support
    truncation_starts: TruncationStarts = ()  # the first value of each such sum that does not start at its minimum


class CompiledProblem(NamedTuple):
    """A problem after elimination, and the same problem in the unconstrained coordinates that engines use."""

    reduced: ReducedProblem
    unconstrained: UnconstrainedProblem


class Plan:
    """A translated model, its validator and its compiled problems. A plan holds no data values."""

    def __init__(self, parsed_model: ParsedModel, binding: Binding, options: PlanOptions) -> None:
        self.options, self.query_cache = options, GuardedCache(MAX_CACHED_QUERIES)
        translator = (options.translator_factory or Translator)(parsed_model, binding, options.fix_observed)
        translator.define_names(name for name in parsed_model.statements if name in binding.layouts)
        conditions = [parse_expression(text) for text in options.conditions]
        requirements = [statement.expression for statement in parsed_model.requirements]
        translator.define_names(name for name in parsed_model.topological_order if translator.is_definable(name))
        self.prior_constraints = _translate_conditions(translator, requirements)
        self.constraints = self.prior_constraints + _translate_conditions(translator, conditions)
        translator.condition_expressions = [*requirements, *conditions]
        self.validator = Validator(translator.checks, translator.variables, self.prior_constraints)

        self._row_weights: dict[Plate | None, Node | None] = {
            plate: translator.make_weight_input(plate) for plate in binding.plates_by_length.values()
        }
        self._assemble = partial(assemble_problem, translator.variables, translator.observations, self.constraints)
        context = self._make_context(binding.get_plate_length)
        context = context._replace(eliminates_continuous=not options.skip_elimination)
        self.assembled_problem = self._assemble(context)
        reduced = apply_rules(self.assembled_problem, context)
        self.compiled = CompiledProblem(reduced, UnconstrainedProblem(reduced.problem))

        roots = [node for node in translator.values.values() if node.op != "data"]
        roots += [node for observation in translator.observations for node in observation.nodes]
        roots += list_parameter_nodes(translator.variables)
        self.row_names = find_row_columns(roots) | {binding.counts_column or ""}
        roots += [constraint.slack for constraint in self.constraints]
        self.data_aggregates = [node for node in walk_graph(roots) if get_input_kind(node) is InputKind.AGGREGATE]
        self.factors = dict(binding.factors)
        self.translator = translator.copy_with_binding(None)

    def _make_context(self, get_length: Callable[[Plate], int] = lambda plate: 0) -> EliminationContext:
        """Return the context for elimination. A plan holds no data, so by default plate lengths are not available."""
        length, starts = self.options.truncation_length, self.options.truncation_starts
        return EliminationContext(get_length, self._row_weights.get, truncation_length=length, truncation_starts=starts)

    @cached_property
    def differentiable_problem(self) -> CompiledProblem:
        """The problem for engines that need a gradient, reduced only by the rules that preserve one."""
        if self.options.skip_elimination or self.compiled.unconstrained.gradient_program:
            return self.compiled
        reduced = apply_rules(self.assembled_problem, self._make_context()._replace(requires_gradient=True))
        return CompiledProblem(reduced, UnconstrainedProblem(reduced.problem))

    def get_constrained_prior(self, binding: Binding) -> UnconstrainedProblem:
        """Return the joint density before any observation, restricted by the `require` statements.

        Its integral is their probability, which normalizes the evidence. An observed variable is integrated out too.
        """

        def build_problem() -> UnconstrainedProblem:
            from posteriori.inference.elimination.constrained_mass import marginalize_constrained_leaves
            from posteriori.modeling.translation.generative import GenerativeTranslator

            parsed_model = self.translator.parsed_model
            translator = GenerativeTranslator(parsed_model, binding)
            requirements = [statement.expression for statement in parsed_model.requirements]
            conditions = [_split_condition(translator, expression) for expression in requirements]
            variables, remaining_cases, factors = marginalize_constrained_leaves(
                translator.variables, [cases for _, cases in conditions], self._row_weights.get
            )
            constraints = [
                constraint
                for condition, cases in conditions
                if cases in remaining_cases
                for constraint in _make_constraints(condition, cases)
            ]
            context = self._make_context()._replace(truncation_length=0)
            return UnconstrainedProblem(assemble_problem(variables, factors, constraints, context).problem)

        problem: UnconstrainedProblem = self.query_cache.get_or_build(("constrained prior",), [binding], build_problem)
        return problem

    def get_mode_problem(self, binding: Binding) -> CompiledProblem:
        """Return the problem whose maximum is the joint mode. It has no Jacobian, and its rules maximize."""

        def build_problem() -> CompiledProblem:
            context = self._make_context(binding.get_plate_length)._replace(maximize=True)
            reduced = apply_rules(self._assemble(context), context)
            problem = replace(reduced.problem, is_proper=True)  # a maximum needs no finite integral
            return CompiledProblem(reduced, UnconstrainedProblem(problem, include_jacobian=False))

        return self.query_cache.get_or_build(("mode problem",), [binding], build_problem)

    @cached_property
    def sufficient_statistics(self) -> list[Node] | None:
        """The mergeable reductions over rows that are sufficient for the posterior, or None if there are none."""
        assembled, (reduced, unconstrained) = self.assembled_problem, self.compiled
        roots = [*assembled.problem.terms, *list_parameter_nodes(assembled.eliminated_variables)]
        roots += [unconstrained.log_density, unconstrained.constant_term, *unconstrained.definitions.values()]
        roots += [unconstrained.constant_magnitude, *list_parameter_nodes(reduced.eliminated_variables)]

        def is_statistic(node: Node) -> bool:
            return node.op in MERGEABLE_OPS and not node.placeholders

        def is_data_vector(node: Node) -> bool:
            return node.op == "to_vector" and not node.placeholders

        nodes = walk_graph(roots, lambda node: not (is_statistic(node) or is_data_vector(node)))
        if any(node.plate and not is_element_plate(node.plate) for node in nodes):
            return None
        return [node for node in nodes if is_statistic(node) and any(is_row_plate(arg.plate) for arg in node.args)]


def list_parameter_nodes(variables: Iterable[Variable]) -> list[Node]:
    """Return the parameters of the distributions of all `variables`."""
    return [node for variable in variables for node in variable.distribution.parameter_nodes]


def _translate_conditions(translator: Translator, expressions: Iterable[Expression]) -> list[Constraint]:
    conditions = [_split_condition(translator, expression) for expression in expressions]
    return [constraint for condition, cases in conditions for constraint in _make_constraints(condition, cases)]


def _make_constraints(condition: Node, cases: list[Conjunction]) -> list[Constraint]:
    """Return the inequalities of a condition that is a conjunction, and otherwise one indicator constraint."""
    return cases[0] if len(cases) == 1 else [Constraint(condition - 0.5)]


def _split_condition(translator: Translator, expression: Expression) -> tuple[Node, list[Conjunction]]:
    """Translate a condition to its indicator, and to the disjoint cases in which it holds."""
    condition = cast_to_indicator(translator.translate_query(expression))
    variables = translator.variables
    continuous_nodes = frozenset(variable.node for variable in variables if not variable.distribution.is_discrete)
    has_point_mass = any(
        variable.kind is VariableKind.MIXTURE_INDICATOR and variable.node in condition.placeholders
        for variable in variables
    )
    is_equality = condition.op == "equal" and not has_point_mass
    if is_equality and varies_continuously(add_n(list(condition.args)), continuous_nodes):
        fix = "To condition on a value, put it in the data."
        raise ModelError("a continuous quantity has probability zero of any single value", at=expression.span, fix=fix)
    condition = relax_equalities(condition, continuous_nodes)
    return condition, split_into_disjoint_cases(condition, continuous_nodes)
