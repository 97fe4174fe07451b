"""Hidden Markov models, by backward filtering and forward sampling (the forward-backward algorithm; Rabiner, 1989).

A pass from the last row to the first sums over all state paths. It yields the posterior as an inhomogeneous Markov
chain, with a transition matrix for each row.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.array_ops import broadcast, gather, stack, sum_rows, take
from posteriori.compiler.graph.elementwise import add_n, equal, exp, less, logaddexp, maximum, multiply_no_nan, where
from posteriori.compiler.graph.node import (
    Node,
    Shape,
    constant,
    make_placeholder,
    make_plate_indices,
    rebuild_node,
    substitute_all,
    walk_graph,
)
from posteriori.compiler.graph.plates import Plate, make_internal_plate
from posteriori.compiler.graph.scalarization import flatten_to_scalars, select_by_index, strip_plate_broadcast
from posteriori.compiler.runtime.program import Interpreter
from posteriori.compiler.runtime.scan import Carry, build_scan, flip_all, lag, take_last_row
from posteriori.distributions.base import Distribution, Domain, NodeEvaluator
from posteriori.errors import InferenceError
from posteriori.modeling.problem.problem import ONE, ZERO, Variable, make_variable
from posteriori.modeling.state_space.transition import extract_transition
from posteriori.utils.arrays import Array

# The maximum number of transitions (states times joint values of one row's variables), since each adds nodes to the
# expression graph.
MAX_TRANSITIONS = 1024

Transitions = list[dict[int, Node]]  # a sparse matrix: for each state, a value for each state that can follow it
_PATH_PLATE = make_internal_plate("path")


class HiddenMarkovModel(NamedTuple):
    """A finite state machine whose transitions are weighted by row. State 0 is the state before the first row."""

    state_values: list[tuple[float, ...]]  # the values of the variables in a row that ends in each state
    log_transitions: Transitions  # the log density of a row, including its observations


class MarkovPath(Distribution):
    """The distribution of a state path that starts from state 0.

    `table[i, j]` is the probability, in each row, of a transition from state i to state j.
    """

    name = "MarkovPath"
    domains = {"table": Domain("a table of probabilities", 0.0, 1.0, rank=2)}
    is_discrete = True
    table: Node
    is_sequential = True

    @property
    def transitions(self) -> Transitions:
        """The elements of `table` that are not structural zeros."""
        state_count = self.table.shape[0]
        elements = flatten_to_scalars(self.table)
        return [
            {
                j: probability
                for j, probability in enumerate(elements[i * state_count : (i + 1) * state_count])
                if probability.scalar_value != 0
            }
            for i in range(state_count)
        ]

    def support(self) -> tuple[Node, Node]:
        return ZERO, constant(self.table.shape[0] - 1)

    def log_density(self, x: Node) -> Node:
        """Raise InferenceError: only reintegration needs the density, and no engine integrates over paths."""
        raise InferenceError(
            "this query depends on the whole path of a discrete Markov chain, "
            "and is too rare or too variable to estimate from sampled paths",
            fix="Query fewer rows, or a less extreme value.",
        )

    def sample(self, rng: np.random.Generator, value: NodeEvaluator, size: Shape) -> Array:
        table = make_placeholder("table", _PATH_PLATE, self.table.shape)
        uniform = make_placeholder("uniform draw", _PATH_PLATE)
        transitions = [{j: take(take(table, i), j) for j in row} for i, row in enumerate(self.transitions)]
        interpreter = Interpreter(
            [sample_path(transitions, uniform, _PATH_PLATE)], [table, uniform, make_plate_indices(_PATH_PLATE)]
        )
        return interpreter([value(self.table), rng.random(size), np.zeros((size[0], 1, 1))])[0]


def get_state_range(variable: Variable) -> range | None:
    """Return the support of `variable` if it is a small range of integers that can index states, or else None."""
    lower, upper = variable.node.bounds
    is_finite = (
        variable.distribution.is_discrete
        and upper - lower < MAX_TRANSITIONS
        and not variable.node.shape
        and not variable.distribution.inner_distributions
    )
    return range(math.ceil(lower), math.floor(upper) + 1) if is_finite else None


def push_down_lags(roots: Sequence[Node], latent_nodes: Collection[Node]) -> list[Node]:
    """Rewrite each `lag(f(x))` under `roots` as `f(lag(x))`, where x are the given latent variables.

    The state then holds values of the variables, which are finite in number. Each new lag starts from the lower bound
    of its variable, and the first row still takes the initial value of the original lag.
    """

    def is_dependent(node: Node) -> bool:
        return not node.placeholders.isdisjoint(latent_nodes)

    def lag_leaves(root: Node) -> Node:
        lagged: dict[Node, Node] = {}
        for node in walk_graph([root], lambda node: is_dependent(node) and not node.traits.crosses_rows):
            if not strip_plate_broadcast(node).plate:
                lagged[node] = node
            elif is_dependent(node) and node.args and not node.traits.crosses_rows:
                lagged[node] = rebuild_node(node, [lagged[arg] for arg in node.args])
            else:
                is_state = is_dependent(node) and math.isfinite(node.bounds[0])
                lagged[node] = lag(node, constant(node.bounds[0]) if is_state else gather(node, 0))
        return lagged[root]

    rewritten: dict[Node, Node] = {}
    for node in walk_graph(roots, is_dependent):
        if node.args and is_dependent(node):
            args = [rewritten.get(arg, arg) for arg in node.args]
            rewritten[node] = rebuild_node(node, args)
            if node.op == "lag" and (lagged_argument := lag_leaves(args[0])) is not rewritten[node]:
                rewritten[node] = where(equal(make_plate_indices(node.required_plate), 0), args[1], lagged_argument)
    return [rewritten.get(root, root) for root in roots]


def build_hmm(variables: Sequence[Variable], row_log_density: Node) -> HiddenMarkovModel | None:
    """Enumerate the reachable states and transitions of `variables`, given the log density of one row.

    Return None unless the lagged values on which a row depends have a small, finite state space.
    """
    nodes = [variable.node for variable in variables]
    ranges = [get_state_range(variable) or () for variable in variables]
    if not 0 < math.prod(map(len, ranges)) <= MAX_TRANSITIONS:
        return None
    # Lagging every variable puts it in the state, so that a state determines the values of its row.
    lagged_nodes = [lag(node, constant(node.bounds[0])) for node in nodes]
    transition_form = extract_transition(
        [*push_down_lags([row_log_density], nodes), *lagged_nodes], nodes, nodes[0].required_plate
    )
    if transition_form is None:
        return None
    state_placeholders = list(transition_form.carries)
    joint_values = list(product(*ranges))
    states = [tuple(carry.initial_value.scalar_value for carry in transition_form.carries.values())]
    roots = [transition_form.roots[0], *(carry.next_value for carry in transition_form.carries.values())]
    log_transitions = []
    for state in states:  # a breadth-first search: the loop appends each state that it reaches
        if None in state or len(states) * len(joint_values) > MAX_TRANSITIONS:
            return None
        row = {}
        for joint_value in joint_values:
            assignment = dict(zip([*state_placeholders, *nodes], map(constant, (*state, *joint_value))))
            log_density, *next_values = substitute_all(roots, assignment)
            next_state = tuple(_get_constant_value(value) for value in next_values)
            if next_state not in states:
                states.append(next_state)
            row[states.index(next_state)] = strip_plate_broadcast(log_density)
        log_transitions.append(row)
    variable_indices = [state_placeholders.index(root) for root in transition_form.roots[1:]]
    return HiddenMarkovModel(
        [tuple(state[index] or 0.0 for index in variable_indices) for state in states], log_transitions
    )


def _get_constant_value(node: Node) -> float | None:
    """Return the value of `node` if it is a constant or its bounds coincide, or else None."""
    return flatten_to_scalars(node)[0].scalar_value if node.bounds[0] != node.bounds[1] else node.bounds[0]


def marginalize_paths(log_transitions: Transitions, plate: Plate, maximize: bool) -> tuple[Node, Transitions]:
    """Return the log of the sum over all paths, and the posterior transition probabilities of each row.

    With `maximize`, this is the Viterbi algorithm: return the log density of the most probable path, and indicators
    of the maximizing transitions.
    """
    combine = maximum if maximize else logaddexp
    message_placeholders = [make_placeholder(("backward message", i), plate) for i in range(len(log_transitions))]
    next_messages = [
        reduce(
            combine,
            [log_weight + message_placeholders[j] for j, log_weight in zip(row, flip_all(list(row.values()), plate))],
        )
        for row in log_transitions
    ]
    log_normalizer = reduce(combine, next_messages)  # normalizing each row keeps the messages small, for precision
    carries = {key: Carry(message - log_normalizer, ZERO) for key, message in zip(message_placeholders, next_messages)}
    log_normalizers, initial_message, *backward_messages = build_scan(
        carries, [log_normalizer, carries[message_placeholders[0]].next_value, *message_placeholders], plate
    )
    backward_messages = flip_all(backward_messages, plate)
    transitions = []
    for row in log_transitions:
        log_weights = {j: log_weight + backward_messages[j] for j, log_weight in row.items()}
        log_total = reduce(combine, log_weights.values())
        transitions.append(
            {
                j: equal(log_weight, log_total) if maximize else exp(log_weight - log_total)
                for j, log_weight in log_weights.items()
            }
        )
    return sum_rows(log_normalizers) + take_last_row(initial_message, plate), transitions


def sample_path(transitions: Transitions, uniform: Node, plate: Plate) -> Node:
    """Return the state in each row, by inverse transform sampling of each transition at the value of `uniform`."""
    successors = []
    for row in transitions:
        cumulative_probability = ZERO
        successor = constant(next(iter(row)))
        for probability, candidate in zip(row.values(), list(row)[1:]):
            cumulative_probability = cumulative_probability + probability
            successor = where(less(uniform, cumulative_probability), successor, candidate)
        successors.append(successor)
    state = make_placeholder("state of the path", plate)
    next_state = select_by_index(successors, state)
    return build_scan({state: Carry(next_state, ZERO)}, [next_state], plate)[0]


def compute_state_probabilities(
    transitions: Transitions, plate: Plate, known_state: tuple[Node, Node] | None = None
) -> tuple[list[Node], list[Node]]:
    """Return the marginal probability of each state before each row, and after it.

    `known_state` is a row index and the state in that row. The later rows are then conditioned on it.
    """
    previous_probabilities = [make_placeholder(("occupancy", i), plate) for i in range(len(transitions))]
    next_probabilities = [
        add_n(
            [
                multiply_no_nan(probability, row[j])
                for probability, row in zip(previous_probabilities, transitions)
                if j in row
            ]
        )
        for j in range(len(transitions))
    ]
    if known_state:
        next_probabilities = [
            where(equal(make_plate_indices(plate), known_state[0]), equal(known_state[1], j), probability)
            for j, probability in enumerate(next_probabilities)
        ]
    carries = {
        key: Carry(probability, ZERO if j else ONE)
        for j, (key, probability) in enumerate(zip(previous_probabilities, next_probabilities))
    }
    scan_outputs = build_scan(carries, [*previous_probabilities, *next_probabilities], plate)
    return scan_outputs[: len(transitions)], scan_outputs[len(transitions) :]


def make_path_variable(variables: Sequence[Variable], transitions: Transitions) -> Variable:
    """Return one `MarkovPath` variable that replaces `variables`, named after the first of them."""
    first_variable = variables[0]
    state_count = len(transitions)
    table = stack(*(stack(*(row.get(j, ZERO) for j in range(state_count))) for row in transitions))
    return make_variable(
        first_variable.name, ("path", first_variable.node.attr), MarkovPath(table), first_variable.node.plate, ()
    )


def decode_path(
    variables: Sequence[Variable], state_values: Sequence[tuple[float, ...]], path: Node
) -> dict[Node, Node]:
    """Return each of `variables` as an expression in `path`, the state index in each row."""
    back_substitutions = {}
    for variable, column in zip(variables, zip(*state_values)):
        is_consecutive = list(column) == [column[0] + i for i in range(len(column))]
        back_substitutions[variable.node] = broadcast(
            path + column[0] if is_consecutive else take(constant(column), path), path.plate, ()
        )
    return back_substitutions
