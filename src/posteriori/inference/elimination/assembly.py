"""Assemble variables and observations into a problem, and prune the latent variables that no observation depends on.

The pruned variables (barren nodes) integrate to one. They are kept as eliminated variables, with their priors.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from posteriori.compiler.graph.array_ops import broadcast
from posteriori.compiler.graph.node import Node
from posteriori.errors import InferenceError, WeightedLatentError
from posteriori.inference.elimination.reduced_problem import ReducedProblem
from posteriori.inference.elimination.rule import EliminationContext, EliminationStage, apply_rules, get_rules
from posteriori.inference.elimination.sufficient_statistics import build_log_density_terms, hoist_data_sums
from posteriori.modeling.problem.observation import Observation
from posteriori.modeling.problem.problem import (
    ONE,
    ZERO,
    Constraint,
    Problem,
    Variable,
    VariableKind,
    make_support_constraints,
)
from posteriori.modeling.state_space.simulation import build_generative_form
from posteriori.modeling.state_space.transition import find_ancestors


def assemble_problem(
    variables: Sequence[Variable],
    observations: Sequence[Observation],
    constraints: Sequence[Constraint],
    context: EliminationContext,
) -> ReducedProblem:
    """Build the joint log density of a model, after applying the elimination rules of the `FACTORS` stage.

    With `context.maximize`, only anonymous noise is pruned, because every other variable affects the joint mode.
    Raise InferenceError if a pruned variable has an improper prior, and WeightedLatentError if a latent variable
    remains on a plate whose rows are weighted.
    """

    def get_weight(variable: Variable) -> Node | None:
        return context.get_row_weight(variable.node.plate) if variable.node.plate else None

    relevant_nodes = _find_relevant_nodes(variables, observations, constraints, context.maximize)
    retained = [variable for variable in variables if variable.node in relevant_nodes]
    pruned = [variable for variable in variables if variable.node not in relevant_nodes]
    for variable in reversed(pruned):
        if not variable.distribution.is_proper:
            raise InferenceError(
                f"the posterior is improper: {variable.name} has a flat prior, and nothing observed depends on it",
                fix=f"Give {variable.name} a proper prior, or add data that depend on it.",
            )
    priors = [
        Observation(variable.name, variable.distribution, variable.node, get_weight(variable) or ONE)
        for variable in retained
    ]
    eliminated_variables, back_substitutions = build_generative_form(pruned)
    reduced = ReducedProblem(
        Problem(tuple(retained), (), tuple(constraints)),
        tuple(eliminated_variables),
        back_substitutions,
        factors=(*priors, *observations),
    )
    reduced = apply_rules(reduced, context, get_rules(EliminationStage.FACTORS))
    for variable in reduced.problem.variables:
        if get_weight(variable):
            raise WeightedLatentError.for_name(variable.name)
    return replace(reduced, problem=_absorb_factors(reduced.problem, reduced.factors), factors=())


def _find_relevant_nodes(
    variables: Sequence[Variable],
    observations: Sequence[Observation],
    constraints: Sequence[Constraint],
    maximize: bool,
) -> frozenset[Node]:
    """Return the ancestors of the observations and constraints, and with `maximize` those of all named variables."""
    roots = frozenset().union(*(node.placeholders for observation in observations for node in observation.nodes))
    roots = roots.union(*(constraint.slack.placeholders for constraint in constraints))
    named_nodes = [
        variable.node for variable in variables if maximize and variable.kind is not VariableKind.ANONYMOUS_NOISE
    ]
    return frozenset(find_ancestors(variables, roots.union(named_nodes)))


def _absorb_factors(problem: Problem, factors: Sequence[Observation]) -> Problem:
    """Return `problem` with the log density terms, constraints and breakpoint hints of `factors` added."""
    terms = list(problem.terms)
    constraints = list(problem.constraints)
    breakpoint_hints: list[Node] = []
    for factor in factors:
        distribution, value = factor.distribution, factor.value
        constraints += factor.constraints
        if distribution:
            terms += build_log_density_terms(distribution, value, factor.weight)
            constraints += [
                constraint
                for constraint in make_support_constraints(distribution, value, factor.weight)
                if constraint.slack.placeholders or value.placeholders
            ]
            breakpoint_hints += [hint for hint in distribution.get_breakpoint_hints(value) if hint.placeholders]
        if factor.log_factor is not ZERO:
            terms += hoist_data_sums(broadcast(factor.log_factor, value.plate, value.shape), factor.weight)
    return Problem(problem.variables, tuple(terms), tuple(constraints), breakpoint_hints=tuple(breakpoint_hints))
