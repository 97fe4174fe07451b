"""Elimination rules for state-space models: the forward-backward algorithm and the Kalman filter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from posteriori.compiler.graph.array_ops import broadcast, count_rows, stack, to_rows, to_vector
from posteriori.compiler.graph.elementwise import add_n, multiply_no_nan
from posteriori.compiler.graph.node import constant, make_placeholder, make_plate_indices, substitute_all
from posteriori.compiler.graph.plates import Plate, is_row_plate
from posteriori.compiler.graph.scalarization import flatten_to_scalars, sparse_dot
from posteriori.compiler.runtime.scan import assemble_from_scalars
from posteriori.distributions import Normal
from posteriori.inference.elimination.discrete import build_row_log_density
from posteriori.inference.elimination.linear_gaussian import find_linear_block
from posteriori.inference.elimination.reduced_problem import ReducedProblem
from posteriori.inference.elimination.rule import EliminationContext, EliminationRule, EliminationStage, register_rule
from posteriori.modeling.problem.problem import (
    ONE,
    ZERO,
    Problem,
    Variable,
    extract_residual,
    gaussian_log_kernel,
    make_variable,
)
from posteriori.modeling.state_space.transition import extract_coefficient_rows, extract_transition, find_recurrences
from posteriori.numerics.gamma_functions import LOG_SQRT_TWO_PI
from posteriori.utils.lazy_import import LazyModule

if TYPE_CHECKING:
    from posteriori.modeling.state_space import hmm, kalman
else:
    hmm = LazyModule("posteriori.modeling.state_space.hmm")
    kalman = LazyModule("posteriori.modeling.state_space.kalman")

# The maximum dimension of the Kalman filter's state, including the static variables that augment it. The cost per row
# is cubic in the dimension.
MAX_STATE_DIMENSION = 30


def _format_names(variables: Sequence[Variable]) -> str:
    return ", ".join(variable.name for variable in variables)


def eliminate_hidden_markov(reduced: ReducedProblem, context: EliminationContext) -> ReducedProblem:
    """Sum out each hidden Markov chain by the forward-backward algorithm, or maximize by the Viterbi algorithm."""
    variables = list(reduced.problem.variables)
    factors = list(reduced.factors)
    result = ReducedProblem(Problem((), (), ()))
    plates = [
        variable.node.plate for variable in variables if variable.node.plate and variable.distribution.is_discrete
    ]
    for plate in dict.fromkeys(plates):
        state_variables = [
            variable
            for variable in variables
            if variable.node.plate == plate
            and hmm.get_state_range(variable)
            and variable.node not in context.excluded_nodes
        ]
        state_nodes = {variable.node for variable in state_variables}
        dependent_factors = [
            factor for factor in factors if any(not node.placeholders.isdisjoint(state_nodes) for node in factor.nodes)
        ]
        if not find_recurrences((node for factor in dependent_factors for node in factor.nodes), state_nodes):
            continue
        log_densities = [multiply_no_nan(factor.weight, build_row_log_density(factor)) for factor in dependent_factors]
        if any(log_density.plate != plate for log_density in log_densities):
            continue
        if any(not constraint.slack.placeholders.isdisjoint(state_nodes) for constraint in reduced.problem.constraints):
            continue
        model = hmm.build_hmm(state_variables, add_n(log_densities))
        if model is None:
            continue

        log_marginal, transitions = hmm.marginalize_paths(model.log_transitions, plate, context.maximize)
        if context.maximize:
            eliminated_variables = []
            path = hmm.sample_path(transitions, constant(0.5), plate)  # the transition probabilities are 0 or 1
        else:
            eliminated_variables = [hmm.make_path_variable(state_variables, transitions)]
            path = eliminated_variables[0].node
        result = result.apply_step(
            result.problem.extend(terms=[log_marginal]),
            eliminated_variables,
            hmm.decode_path(state_variables, model.state_values, path),
            f"{_format_names(state_variables)} summed out (forward-backward)",
        )
        factors = [factor for factor in factors if factor not in dependent_factors]
        variables = [variable for variable in variables if variable not in state_variables]
    return reduced.apply_factor_step(result, variables, factors) if result.steps else reduced


def eliminate_by_kalman_filter(reduced: ReducedProblem, context: EliminationContext) -> ReducedProblem:
    """Integrate out the linear-Gaussian states of each plate with a square-root information filter.

    The initial state and the static variables remain in the problem, in one additional Gaussian term. The state is
    augmented with static variables only if the linear-Gaussian rule will integrate them out afterwards.
    """
    latent_nodes = frozenset(variable.node for variable in reduced.problem.variables)
    for plate in dict.fromkeys(node.required_plate for node in find_recurrences(reduced.problem.terms, latent_nodes)):
        reduced = _filter_plate(reduced, plate, context) or reduced
    return reduced


def _filter_plate(reduced: ReducedProblem, plate: Plate, context: EliminationContext) -> ReducedProblem | None:
    """Run the filter on `plate` with as many static variables as possible, or return None if it does not apply.

    The attempts augment the state with all static variables, then with those that are on no plate, then with none.
    """
    problem = reduced.problem
    block = find_linear_block(problem, context.excluded_nodes)
    dynamic_variables = [variable for variable in block if variable.node.plate == plate]
    static_variables = [
        variable for variable in block if not context.requires_gradient and not is_row_plate(variable.node.plate)
    ]
    if not all(variable.distribution.is_proper for variable in dynamic_variables):
        return None
    for augmenting_variables in (
        static_variables,
        [variable for variable in static_variables if not variable.node.plate],
        [],
    ):
        if result := _filter_augmented_state(
            reduced, plate, dynamic_variables, augmenting_variables, context.get_length, context.maximize
        ):
            return result
    return None


def _filter_augmented_state(
    reduced: ReducedProblem,
    plate: Plate,
    dynamic_variables: list[Variable],
    static_variables: list[Variable],
    get_length: Callable[[Plate], int],
    maximize: bool,
) -> ReducedProblem | None:
    """Eliminate `dynamic_variables` by a Kalman filter whose state is augmented with `static_variables`.

    Return None if the model is not a linear recurrence in these variables, or exceeds `MAX_STATE_DIMENSION`.
    """
    problem = reduced.problem
    dynamic_nodes = [variable.node for variable in dynamic_variables]
    block_nodes = {*dynamic_nodes, *(variable.node for variable in static_variables)}
    residuals = {
        term: extract_residual(term) for term in problem.terms if not term.placeholders.isdisjoint(block_nodes)
    }
    filtered_residuals = {
        term: residual
        for term, residual in residuals.items()
        if residual and (residual.plate == plate or not residual.placeholders.isdisjoint(dynamic_nodes))
    }
    roots = [filtered_residuals[term] for term in problem.terms if term in filtered_residuals]
    form = extract_transition(roots, block_nodes, plate)
    if form is None or not form.carries:
        return None

    # The residuals and the next state form one matrix, with columns [dynamic variables, state, static variables, 1].
    scalars = flatten_to_scalars(*form.roots, *(carry.next_value for carry in form.carries.values()))
    static_nodes = [
        variable.node
        for variable in static_variables
        if any(variable.node in scalar.placeholders for scalar in scalars)
    ]
    level_vectors = {
        node: make_placeholder(("flat", node.attr), None, (get_length(node.required_plate), *node.shape))
        for node in static_nodes
        if node.plate
    }
    static_vectors = [level_vectors.get(node, node) for node in static_nodes]
    state_size = len(form.carries)
    if state_size + sum(vector.size for vector in static_vectors) > MAX_STATE_DIMENSION:
        return None
    scalars = substitute_all(
        scalars,
        {node: to_rows(vector, make_plate_indices(node.required_plate)) for node, vector in level_vectors.items()},
    )
    matrix = extract_coefficient_rows(scalars, [*dynamic_nodes, *form.carries, *static_vectors])
    if matrix is None:
        return None
    residual_matrix, transition_matrix = matrix[:-state_size], matrix[-state_size:]
    static_scalars = flatten_to_scalars(
        *(to_vector(node, level_vectors[node].shape[0]) if node.plate else node for node in static_nodes)
    )
    dynamic_size = sum(node.size for node in dynamic_nodes)
    identity_rows = [
        [ONE if j == dynamic_size + state_size + i else ZERO for j in range(len(matrix[0]))]
        for i in range(len(static_scalars))
    ]
    filter_result = kalman.run_information_filter(
        residual_matrix, transition_matrix + identity_rows, dynamic_size, plate
    )

    noise_variables = [
        make_variable(variable.name, ("standard", variable.node.attr), Normal(0, 1), plate, variable.node.shape)
        for variable in dynamic_variables
    ]
    noise = [ZERO] * dynamic_size if maximize else flatten_to_scalars(*(variable.node for variable in noise_variables))
    values, states = kalman.run_smoother(filter_result, transition_matrix, form.carries, static_scalars, noise, plate)
    elements = iter(values)
    row_values = {
        node: broadcast(assemble_from_scalars(elements, node.shape), plate, node.shape) for node in dynamic_nodes
    }
    # The model's recurrences are read from the smoother's state, because recomputing an unstable recurrence amplifies
    # rounding error.
    row_values |= dict(zip(form.recurrences, substitute_all(form.recurrences.values(), row_values)))
    back_substitutions = dict(zip(row_values, substitute_all(row_values.values(), states)))

    initial_state = [*(carry.initial_value for carry in form.carries.values()), *static_scalars, ONE]
    initial_term = gaussian_log_kernel(stack(*(sparse_dot(row, initial_state) for row in filter_result.initial_factor)))
    terms = [filter_result.log_kernel, initial_term]
    if not maximize:
        terms += [filter_result.log_jacobian, dynamic_size * LOG_SQRT_TWO_PI * count_rows(plate)]
    marginal_problem = replace(
        problem,
        variables=tuple(variable for variable in problem.variables if variable not in dynamic_variables),
        terms=(*(term for term in problem.terms if term not in filtered_residuals), *terms),
        breakpoint_hints=tuple(hint for hint in problem.breakpoint_hints if hint.placeholders.isdisjoint(block_nodes)),
    )
    step = f"{_format_names(dynamic_variables)} integrated out (Kalman filter)" if dynamic_variables else None
    return reduced.apply_step(marginal_problem, [] if maximize else noise_variables, back_substitutions, step)


HIDDEN_MARKOV = register_rule(
    EliminationRule(
        "hidden Markov",
        eliminate_hidden_markov,
        order=10,
        stage=EliminationStage.FACTORS,
        is_discrete=True,
        supports_maximization=True,
        preserves_gradient=True,
    )
)
KALMAN_FILTER = register_rule(
    EliminationRule(
        "Kalman filter", eliminate_by_kalman_filter, order=10, supports_maximization=True, preserves_gradient=True
    )
)
