"""Reduction of a query on a state-space model to the marginal of each row, or to the few rows that it selects."""

from __future__ import annotations

from functools import partial

from posteriori.compiler.graph.analysis import AffineForm, classify_linearity, extract_affine_form
from posteriori.compiler.graph.array_ops import broadcast, gather, stack, take
from posteriori.compiler.graph.elementwise import multiply_no_nan
from posteriori.compiler.graph.node import Node, constant, make_placeholder, substitute_all, walk_graph
from posteriori.compiler.graph.plates import Plate
from posteriori.compiler.graph.scalarization import flatten_to_scalars, sparse_dot
from posteriori.compiler.runtime.scan import assemble_from_scalars, lag
from posteriori.distributions import Categorical, Normal
from posteriori.inference.queries.gaussian_projection import build_correlated_normals
from posteriori.inference.queries.rewrites import (
    SimplifiedQuery,
    is_standard_normal,
    push_down_indexing,
    replace_variable,
    standardize_normal,
)
from posteriori.modeling.problem.problem import ONE, ZERO, Variable, make_variable
from posteriori.modeling.state_space import hmm, kalman
from posteriori.modeling.state_space.transition import extract_coefficient_rows, extract_transition, find_recurrences

# The maximum number of rows, or linear combinations of rows, selected from a state path. Each becomes a variable.
MAX_SELECTED_ROWS = 32


def marginalize_hidden_states(query: SimplifiedQuery) -> SimplifiedQuery:
    """Replace the paths of hidden states in `query` by their marginals, where the query allows it."""
    for index in reversed(range(len(query.eliminated_variables))):
        query = standardize_normal(query, index) or query
    for index in reversed(range(len(query.eliminated_variables))):
        if isinstance(query.eliminated_variables[index].distribution, hmm.MarkovPath):
            query = query.map_nodes(partial(push_down_indexing, active_latents=query.variable_nodes))
            query = _marginalize_hmm_by_row(query, index) or _marginalize_hmm_at_rows(query, index) or query
    query = query.map_nodes(partial(push_down_indexing, active_latents=query.variable_nodes))
    plate = next((root.plate for root in query.roots if root.plate), None)
    if plate is None:
        return query  # `project_gaussian_noise` needs only the gradient of a linear recurrence
    for other_plate in dict.fromkeys(
        variable.node.plate for variable in query.eliminated_variables if variable.node.plate not in (None, plate)
    ):
        query = _project_path_noise(query, other_plate or "") or query
    return _marginalize_gaussian_by_row(query, plate) or query


# Hidden Markov models


def _marginalize_hmm_by_row(query: SimplifiedQuery, index: int) -> SimplifiedQuery | None:
    """Replace a hidden Markov path by the marginal of each row's state, or of each pair of consecutive states."""
    variable = query.eliminated_variables[index]
    node, plate = variable.node, variable.node.required_plate
    assert isinstance(variable.distribution, hmm.MarkovPath)
    query = query.map_nodes(partial(hmm.push_down_lags, latent_nodes=[node]))
    previous_state = lag(node, ZERO)
    transitions = variable.distribution.transitions
    descendants = {node}
    for other in query.eliminated_variables:
        if not other.parents.isdisjoint(descendants):
            descendants.add(other.node)
    cross_row_nodes = {
        term
        for term in walk_graph(query.nodes)
        if term.traits.crosses_rows and not term.placeholders.isdisjoint(descendants)
    }
    if cross_row_nodes - {previous_state}:
        return None
    previous_probabilities, probabilities = hmm.compute_state_probabilities(transitions, plate)
    pairs = [(i, j) for i, row in enumerate(transitions) for j in row]
    if cross_row_nodes:
        probabilities = [multiply_no_nan(previous_probabilities[i], transitions[i][j]) for i, j in pairs]
    distribution = Categorical(stack(*probabilities))
    marginal = make_variable(variable.name, ("marginal", node.attr), distribution, plate, ())
    substitutions = {
        old: take(constant(column), marginal.node) for old, column in zip((previous_state, node), zip(*pairs))
    }
    return replace_variable(query, index, [marginal], substitutions if cross_row_nodes else {node: marginal.node})


def _marginalize_hmm_at_rows(query: SimplifiedQuery, index: int) -> SimplifiedQuery | None:
    """Replace a hidden Markov path by the states of a few selected rows, each conditional on the previous one."""
    variable = query.eliminated_variables[index]
    node = variable.node
    assert isinstance(variable.distribution, hmm.MarkovPath)
    consumers = [term for term in walk_graph(query.nodes, lambda term: node in term.placeholders) if node in term.args]
    if (
        node in query.nodes
        or len(consumers) > MAX_SELECTED_ROWS
        or any(term.op != "gather" or term.plate for term in consumers)
    ):
        return None
    if any(
        term.args[1].placeholders or (len(consumers) > 1 and term.args[1].scalar_value is None) for term in consumers
    ):
        return None
    consumers.sort(key=lambda consumer: consumer.args[1].scalar_value or 0)
    new_variables: list[Variable] = []
    for row_index, consumer in enumerate(consumers):
        previous_state = (consumers[row_index - 1].args[1], new_variables[-1].node) if row_index else None
        probabilities = hmm.compute_state_probabilities(
            variable.distribution.transitions, node.required_plate, previous_state
        )[1]
        distribution = Categorical(stack(*(gather(probability, consumer.args[1]) for probability in probabilities)))
        new_variables.append(make_variable(variable.name, ("element", consumer), distribution, None, ()))
    return replace_variable(
        query, index, new_variables, {consumer: state.node for consumer, state in zip(consumers, new_variables)}
    )


# Linear Gaussian models


def _project_path_noise(query: SimplifiedQuery, plate: Plate) -> SimplifiedQuery | None:
    """Replace the noise of a recurrence on `plate` by one variable for each linear combination of its rows in use."""
    noise_variables = [variable for variable in query.eliminated_variables if variable.node.plate == plate]
    noise_nodes = [variable.node for variable in noise_variables]
    if not find_recurrences(query.nodes, noise_nodes) or not all(map(is_standard_normal, noise_variables)):
        return None

    def is_active(node: Node) -> bool:
        return not node.placeholders.isdisjoint(noise_nodes)

    active_nodes = [node for node in walk_graph(query.nodes, is_active) if is_active(node)]
    consumers = [
        node
        for node in active_nodes
        if node.plate != plate and any(arg.plate == plate and is_active(arg) for arg in node.args)
    ]
    if any(node.plate for node in consumers) or any(node.plate == plate for node in query.nodes if is_active(node)):
        return None
    if all(node.op == "gather" and node.args[1] is consumers[0].args[-1] for node in consumers):
        return _marginalize_gaussian_at_row(query, consumers, plate)
    scalars = push_down_indexing(flatten_to_scalars(*consumers), query.variable_nodes)
    shared_noise = [
        variable.node
        for variable in query.eliminated_variables
        if is_standard_normal(variable) and not variable.node.plate
    ]
    if not all(classify_linearity(scalars, [*noise_nodes, *shared_noise]).values()):
        shared_noise = []
    forms = [
        form
        for scalar in scalars[:MAX_SELECTED_ROWS]
        if (form := extract_affine_form(scalar, [*noise_nodes, *shared_noise]))
    ]
    if len(forms) < len(scalars):
        return None
    new_variables = [
        make_variable(noise_variables[0].name, ("combination", plate, i), Normal(0, 1), None, ())
        for i in range(len(forms))
    ]
    conditional_forms = [
        AffineForm(
            form.offset
            + sparse_dot(flatten_to_scalars(*form.coefficients[len(noise_nodes) :]), flatten_to_scalars(*shared_noise)),
            form.coefficients,
        )
        for form in forms
    ]
    values = iter(
        build_correlated_normals(conditional_forms, noise_nodes, [variable.node for variable in new_variables], False)
    )
    substitutions = {node: assemble_from_scalars(values, node.shape) for node in consumers}
    return SimplifiedQuery(
        query.roots,
        [*new_variables, *(variable for variable in query.eliminated_variables if variable not in noise_variables)],
    ).substitute(substitutions)


def _marginalize_gaussian_at_row(query: SimplifiedQuery, consumers: list[Node], plate: Plate) -> SimplifiedQuery | None:
    """Compute in one pass the joint distribution of values that all lie in one row, such as the start of a forecast."""
    placeholders = [make_placeholder(("selected_row", i), None, node.shape) for i, node in enumerate(consumers)]
    outer_query = query.substitute(dict(zip(consumers, placeholders)))
    marginalized = _marginalize_gaussian_by_row(
        SimplifiedQuery([*(node.args[0] for node in consumers), *outer_query.roots], outer_query.eliminated_variables),
        plate,
    )
    if marginalized is None:
        return None
    row_variables = {
        variable.node: make_variable(
            variable.name, ("single_row", variable.node), variable.distribution, None, variable.node.shape
        )
        for variable in marginalized.eliminated_variables
        if variable.node.plate == plate
    }
    rows = substitute_all(
        marginalized.roots[: len(consumers)], {node: variable.node for node, variable in row_variables.items()}
    )
    variables = [
        *row_variables.values(),
        *(variable for variable in marginalized.eliminated_variables if variable.node not in row_variables),
    ]
    values = push_down_indexing(
        [gather(row, consumers[0].args[1]) for row in rows], frozenset(variable.node for variable in variables)
    )
    return SimplifiedQuery(marginalized.roots[len(consumers) :], variables).substitute(dict(zip(placeholders, values)))


def _marginalize_gaussian_by_row(query: SimplifiedQuery, plate: Plate) -> SimplifiedQuery | None:
    """Express the state before each row as its mean plus new noise, which is independent of the noise of that row.

    The mean and the covariance factor come from the prediction step of a square-root Kalman filter.
    """
    transition = extract_transition(query.nodes, query.variable_nodes, plate)
    if transition is None or not transition.carries:
        return None
    next_states, initial_states = ([carry[side] for carry in transition.carries.values()] for side in (0, 1))
    input_variables = [
        variable
        for variable in query.eliminated_variables
        if any(variable.node in node.placeholders for node in (*next_states, *initial_states))
    ]
    noise_nodes = [variable.node for variable in input_variables if variable.node.plate == plate]
    if not all(is_standard_normal(variable) for variable in input_variables if variable.node in noise_nodes):
        return None
    later_inputs = frozenset().union(*(node.placeholders for node in (*next_states, *transition.roots)))
    initial_candidates = [
        variable.node
        for variable in input_variables
        if is_standard_normal(variable) and not variable.node.plate and variable.node not in later_inputs
    ]
    shared_candidates = [
        variable.node
        for variable in input_variables
        if not variable.node.plate and variable.node not in initial_candidates
    ]
    for initial_noise, shared_inputs in ((initial_candidates, shared_candidates), (initial_candidates, []), ([], [])):
        transition_rows, initial_rows = (
            extract_coefficient_rows(next_states, [*noise_nodes, *transition.carries, *shared_inputs]),
            extract_coefficient_rows(initial_states, [*initial_noise, *shared_inputs]),
        )
        if transition_rows and initial_rows and (noise_nodes or initial_noise or shared_inputs):
            break
    else:
        return None
    initial_noise_size = sum(node.size for node in initial_noise)
    initial_mean, initial_factor = (
        [row[initial_noise_size:] for row in initial_rows],
        [row[:initial_noise_size] for row in initial_rows],
    )
    mean, factor = kalman.propagate_moments(
        transition_rows, initial_mean, initial_factor, sum(node.size for node in noise_nodes), plate
    )
    new_variables = [
        make_variable(input_variables[0].name, ("state_noise", i), Normal(0, 1), plate, ())
        for i in range(len(next_states))
    ]
    noise, mean_basis = [variable.node for variable in new_variables], [*flatten_to_scalars(*shared_inputs), ONE]
    states = [sparse_dot(row, mean_basis) + sparse_dot(column, noise) for row, column in zip(mean, zip(*factor))]
    new_nodes = substitute_all(transition.roots, dict(zip(transition.carries, states)))
    query = query.map_nodes(
        lambda _: [broadcast(new, old.plate, old.shape) for new, old in zip(new_nodes, query.nodes)]
    )
    return SimplifiedQuery(query.roots, [*new_variables, *query.eliminated_variables])
