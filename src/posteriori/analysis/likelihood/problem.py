"""Construction of the marginal likelihood: priors supply only their support, and random effects are integrated out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, Self

from posteriori.analysis.likelihood.random_effects import RandomEffects, build_random_effects
from posteriori.compiler.graph.elementwise import add_n, exp, square
from posteriori.compiler.graph.node import Node, Shape, substitute_all
from posteriori.compiler.graph.plates import Plate, is_row_plate
from posteriori.distributions import Distribution, Flat, Truncated
from posteriori.distributions.base import SupportKind
from posteriori.distributions.family import broadcast_like
from posteriori.distributions.multivariate import MultivariateNormal
from posteriori.distributions.truncation import is_infinite_bound
from posteriori.errors import InferenceError, ModelError
from posteriori.inference.elimination.assembly import assemble_problem
from posteriori.inference.elimination.discrete import VARIABLE_ELIMINATION
from posteriori.inference.elimination.linear_gaussian import LINEAR_GAUSSIAN
from posteriori.inference.elimination.reduced_problem import ReducedProblem
from posteriori.inference.elimination.rule import EliminationContext, apply_rules
from posteriori.inference.posterior.plan import CompiledProblem, Plan
from posteriori.inference.queries.rewrites import find_required_variables
from posteriori.inference.target.transforms import count_coordinates
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.problem.observation import Observation
from posteriori.modeling.problem.problem import ZERO, Variable, VariableKind

# Negative log of a truncated distribution's retained mass at which its rounding penalty reaches 1 nat.
MAX_NEGATIVE_LOG_MASS = 1e8
# Retained mass of a truncated distribution, as a fraction of the tail that contains it, at which its rounding penalty
# reaches 1 nat.
MIN_TAIL_MASS_FRACTION = 1e-10


class FlatOnSupport(Distribution):
    """The improper distribution with density 1 on the support of a prior."""

    name = "Flat"
    is_proper = False
    needs_tail_variance_check = False

    def __init__(self, prior: Distribution) -> None:
        self.prior = prior
        self.is_discrete = prior.is_discrete
        self.support_kind = prior.support_kind
        self.is_gaussian_or_flat = prior.support_kind is not SupportKind.CORRELATION_MATRIX

    @property
    def parameter_nodes(self) -> list[Node]:
        return self.prior.parameter_nodes

    @property
    def event_shape(self) -> Shape:
        return self.prior.event_shape

    def map_parameters(self, change: Callable[[Node], Node]) -> Self:
        return type(self)(self.prior.map_parameters(change))

    def support(self) -> tuple[Node, Node]:
        return self.prior.support()

    def log_density(self, x: Node) -> Node:
        return broadcast_like(ZERO, x)

    def get_location_scale(self) -> tuple[Node, Node] | None:
        return self.prior.get_location_scale()


class LikelihoodProblem(NamedTuple):
    """A compiled log likelihood, with the variables that it estimates and those that it integrates out."""

    compiled: CompiledProblem
    parameters: tuple[Variable, ...]
    integrated_names: tuple[str, ...]
    # The linear parameters as their conditional optima plus a function of `noise`, whose elements are
    # independent with unit variance.
    linear_parameter_expansions: Mapping[Node, Node]
    noise: tuple[Node, ...]
    random_effects: RandomEffects | None  # the effects that need numerical integration

    @property
    def parameter_nodes(self) -> frozenset[Node]:
        return frozenset(variable.node for variable in self.parameters)


def get_likelihood_problem(plan: Plan, binding: Binding) -> LikelihoodProblem:
    """Return the likelihood problem of `plan`, which is built on first use and cached."""
    likelihood: LikelihoodProblem = plan.query_cache.get_or_build(
        ("likelihood",), [binding], lambda: _build_likelihood_problem(plan, binding)
    )
    return likelihood


def _is_free_parameter(variable: Variable) -> bool:
    """Return True if maximum likelihood estimates `variable`, and False if it integrates `variable` out."""
    return (
        not variable.parents
        and not is_row_plate(variable.node.plate)
        and variable.kind is not VariableKind.ANONYMOUS_NOISE
    )


def _build_rounding_penalty(distribution: Distribution) -> Node:
    """Return a penalty that exceeds the rounding error of a truncated log density, and is negligible elsewhere.

    Without a prior, the optimizer can reach parameters at which the retained mass is exp(-1e16), or the difference of
    two equal numbers. Rounding error there would be mistaken for the maximum.
    """
    penalties = [_build_rounding_penalty(inner) for inner in distribution.inner_distributions]
    if isinstance(distribution, Truncated) and (log_mass := distribution.log_mass).placeholders:
        penalties.append(square(log_mass / MAX_NEGATIVE_LOG_MASS))
        log_tails = (
            distribution.inner.guarded_log_tail(distribution.lower, True),
            distribution.inner.guarded_log_tail(distribution.upper, False),
        )
        if (
            not (is_infinite_bound(distribution.lower) or is_infinite_bound(distribution.upper))
            and log_tails[0]
            and log_tails[1]
        ):
            penalties.append(square(MIN_TAIL_MASS_FRACTION * exp(log_tails[0] + log_tails[1] - log_mass)))
    return add_n([ZERO, *penalties])


def _add_rounding_penalty(observation: Observation) -> Observation:
    penalty = _build_rounding_penalty(observation.distribution) if observation.distribution else ZERO
    return (
        observation._replace(log_factor=observation.log_factor - broadcast_like(penalty, observation.value))
        if penalty.placeholders
        else observation
    )


def _build_likelihood_problem(plan: Plan, binding: Binding) -> LikelihoodProblem:
    """Replace the parameters' priors by flat ones, integrate out the effects, and profile out linear parameters."""
    translator = plan.translator.copy_with_binding(binding)
    observations = list(map(_add_rounding_penalty, translator.observations))
    roots = [node for observation in translator.observations for node in observation.nodes]
    variables = find_required_variables(
        [*roots, *(constraint.slack for constraint in plan.constraints)], translator.variables
    )
    parameters = tuple(filter(_is_free_parameter, variables))
    parameter_priors = {
        variable.node: Flat() if isinstance(variable.distribution, MultivariateNormal) else variable.distribution
        for variable in parameters
    }
    effects = [variable for variable in variables if variable.node not in parameter_priors]
    for variable in effects:
        if any(variable.node in constraint.slack.placeholders for constraint in plan.constraints):
            raise ModelError(
                f"require restricts {variable.name}, which maximum likelihood integrates out",
                fix=f"Restrict {variable.name} with Truncated instead.",
            )

    flat_variables = [
        original._replace(distribution=FlatOnSupport(parameter_priors[original.node]))
        if original.node in parameter_priors
        else original
        for original in variables
    ]
    context = EliminationContext(binding.get_plate_length, translator.make_weight_input)
    reduced = assemble_problem(flat_variables, observations, plan.constraints, context)
    if effects:
        reduced = apply_rules(
            reduced, context._replace(eliminates_discrete=False, excluded_nodes=frozenset(parameter_priors))
        )
    problem = replace(reduced.problem, is_proper=True)
    integrated_names = tuple(dict.fromkeys(variable.name for variable in effects))
    marginal = replace(
        reduced, problem=problem, eliminated_variables=(), back_substitutions={}, collinearity_check=None
    )
    remaining_effects = [variable for variable in problem.variables if variable.node not in parameter_priors]
    if remaining_effects:
        flat_parameters = tuple(variable for variable in flat_variables if variable.node in parameter_priors)
        random_effects = len(effects) == 1 and build_random_effects(
            effects[0], flat_parameters, observations, plan.constraints
        )
        if random_effects:
            compiled = CompiledProblem(
                ReducedProblem(random_effects.unconstrained.source_problem), random_effects.unconstrained
            )
            return LikelihoodProblem(compiled, parameters, integrated_names, {}, (), random_effects)
        raise InferenceError(
            f"maximum likelihood must integrate out {remaining_effects[0].name}, "
            "which is neither linear-Gaussian nor the only random effect of each row",
            fix=f"Use posterior(); or give {remaining_effects[0].name} a prior without unknowns, "
            "which makes it a parameter.",
        )
    # Profiling gives the estimates of the linear parameters, and integrating gives their conditional covariance.
    profiled = apply_rules(marginal, context._replace(maximize=True), [LINEAR_GAUSSIAN, VARIABLE_ELIMINATION])
    integrated = apply_rules(marginal, context, [LINEAR_GAUSSIAN])
    discrete_substitutions = {
        node: value for node, value in profiled.back_substitutions.items() if node not in integrated.back_substitutions
    }
    linear_expansions = substitute_all(integrated.back_substitutions.values(), discrete_substitutions)
    expansions = dict(zip(integrated.back_substitutions, linear_expansions)) | discrete_substitutions
    compiled = CompiledProblem(profiled, UnconstrainedProblem(profiled.problem, include_jacobian=False))
    return LikelihoodProblem(
        compiled,
        parameters,
        integrated_names,
        expansions,
        tuple(variable.node for variable in integrated.eliminated_variables),
        None,
    )


def count_free_parameters(variable: Variable, plate_lengths: Mapping[Plate, int]) -> int:
    """Return the number of free scalars in `variable`, over all levels of its plate."""
    size = variable.node.size if variable.distribution.is_discrete else count_coordinates(variable)
    return size * (plate_lengths[variable.node.plate] if variable.node.plate else 1)
