"""The filtering distribution of a state-space model after its last row, as the initial state for further rows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.analysis import extract_affine_form
from posteriori.compiler.graph.array_ops import dot, gather, list_elements, take
from posteriori.compiler.graph.elementwise import add_n
from posteriori.compiler.graph.node import Node, Shape, constant, make_data_leaf
from posteriori.compiler.graph.plates import Plate
from posteriori.compiler.graph.scalarization import flatten_to_scalars
from posteriori.compiler.runtime.scan import assemble_from_scalars
from posteriori.distributions import Categorical, Normal
from posteriori.inference.posterior.posterior import Posterior
from posteriori.inference.queries.marginal import Marginal
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.inference.queries.rewrites import (
    SimplifiedQuery,
    find_required_variables,
    is_standard_normal,
    standardize_normal,
)
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.input_keys import InputKey, InputKind
from posteriori.modeling.notation.parser import Expression
from posteriori.modeling.notation.symbol_table import ParsedModel
from posteriori.modeling.translation.functions import AGGREGATE_FUNCTIONS
from posteriori.modeling.translation.translator import Translator
from posteriori.utils.arrays import Array

CROSS_ROW_FUNCTIONS = ("prev", "cumsum", *AGGREGATE_FUNCTIONS)  # the functions of the notation that read other rows
# The maximum number of joint values of a discrete filtered state, the same limit as for hidden Markov elimination.
MAX_DISCRETE_STATES = 64
# A filtered state probability below this is close to underflow and forces a full refit, because later rows can make it
# large again.
MIN_STATE_PROBABILITY = 1e-200


@dataclass(frozen=True)
class InitialStateSchema:
    """The structure of a filtered state: Gaussian, unless it has `outcomes`. It is the plan's translator factory."""

    shapes: tuple[tuple[str, Shape], ...]  # the source text and shape of the first argument of each `prev` call
    outcomes: tuple[range | None, ...] = ()  # the support of each element, or None if the data determine its value

    def __call__(self, parsed_model: ParsedModel, binding: Binding, fix_observed: bool) -> Translator:
        return FilterTranslator(parsed_model, binding, self)


class FilterBinding(Binding):
    """The rows of one update, with the parameters of the state distribution before them."""

    state_parameters: Mapping[str, Array]

    def get_supplied_input(self, name: str, plate: Plate | None) -> Array:
        return self.state_parameters[name][..., None, None, None]


class FilterTranslator(Translator):
    """A translator in which every `prev` starts from the filtered state of the earlier rows."""

    def __init__(self, parsed_model: ParsedModel, binding: Binding, schema: InitialStateSchema) -> None:
        super().__init__(parsed_model, binding)
        size = sum(math.prod(shape) for _, shape in schema.shapes)
        mean = make_data_leaf(InputKey(InputKind.SUPPLIED, "mean"), None, (size,))
        span = next(iter(parsed_model.statements.values())).span
        if schema.outcomes:
            supports = (support or [0] for support in schema.outcomes)
            joint_outcomes = np.reshape(np.meshgrid(*supports, indexing="ij"), (size, -1))
            key = InputKey(InputKind.SUPPLIED, "probabilities")
            distribution = Categorical(make_data_leaf(key, None, joint_outcomes.shape[1:], (0.0, 1.0)))
            state = self.add_latent_variable("the state", "state", distribution, None, (), span)
            values = [
                take(constant(row), state) if schema.outcomes[index] else take(mean, index)
                for index, row in enumerate(joint_outcomes)
            ]
        else:
            noise = self.add_latent_variable("the state", "state", Normal(0, 1), None, (size,), span)
            factor = make_data_leaf(InputKey(InputKind.SUPPLIED, "factor"), None, (size, size))
            values = list_elements(mean + dot(factor, noise))
        remaining_values = iter(values)
        self._initial_values = {text: assemble_from_scalars(remaining_values, shape) for text, shape in schema.shapes}

    def translate_initial_value(self, call: Expression, shape: Shape, labels: tuple[str, ...] | None) -> Node:
        return self._initial_values[call.args[0].span.text]


class _StateExpressions(NamedTuple):
    """The last state as graph nodes, which the plan caches."""

    shapes: tuple[tuple[str, Shape], ...]
    scalars: list[Node]
    gaussian_forms: list[list[Node]] | None  # the result of `_extract_gaussian_forms`


def reads_all_rows(call: Expression) -> bool:
    """Return True if `call` is an aggregate or a cumulative sum."""
    return call.value == "cumsum" or (call.value in AGGREGATE_FUNCTIONS and len(call.args) == 1)


def _translate_last_state(posterior: Posterior) -> dict[str, Node] | None:
    """Return the last row's value of each argument of prev, by its text, or None if the model is not Markov."""
    translator = posterior.plan.translator.copy_with_binding(posterior.binding)
    calls = [
        (name, call)
        for name, statement in posterior.planner.parsed_model.statements.items()
        for call in statement.expression.find_calls(CROSS_ROW_FUNCTIONS)
    ]
    prev_calls = [(name, call) for name, call in calls if call.value == "prev"]
    initial_value_spans = {
        inner.span for _, call in prev_calls for inner in call.args[1].find_calls(CROSS_ROW_FUNCTIONS)
    }
    if any(reads_all_rows(call) and call.span not in initial_value_spans for _, call in calls):
        return None
    if posterior.plan.constraints or any(name not in translator.values for name, _ in prev_calls):
        return None
    nodes = {call.args[0].span.text: translator.translate_query(call.args[0]) for _, call in prev_calls}
    lengths = {
        text: posterior.binding.get_plate_length(node.plate) if node.plate else 1 for text, node in nodes.items()
    }
    return {text: gather(node, lengths[text] - 1) for text, node in nodes.items()} if all(lengths.values()) else None


def _extract_gaussian_forms(state: PosteriorState, scalars: list[Node]) -> list[list[Node]] | None:
    """Return each scalar's mean followed by its coefficients of standard normal noise, or None if not Gaussian."""
    roots = state.rewrite_nodes(scalars)
    query = SimplifiedQuery(roots, find_required_variables(roots, state.eliminated_variables))
    for variable_index in reversed(range(len(query.eliminated_variables))):
        query = standardize_normal(query, variable_index) or query
    if not all(map(is_standard_normal, query.eliminated_variables)):
        return None
    if not all(root.placeholders <= query.variable_nodes for root in query.roots):
        return None
    noise_nodes = [variable.node for variable in query.eliminated_variables]
    forms = [extract_affine_form(root, noise_nodes) for root in query.roots]
    return None if None in forms else [[form.offset, *form.coefficients] for form in forms if form]


def _build_state_expressions(posterior: Posterior) -> _StateExpressions | None:
    last_state = _translate_last_state(posterior)
    if not last_state:
        return None
    scalars = flatten_to_scalars(*last_state.values())
    shapes = tuple((text, node.shape) for text, node in last_state.items())
    return _StateExpressions(shapes, scalars, _extract_gaussian_forms(posterior.state, scalars))


def compute_filtered_state(posterior: Posterior) -> tuple[InitialStateSchema, dict[str, Array]] | None:
    """Return the distribution of the state after the last row, if it is exactly Gaussian or has a small support.

    The parameters are "mean" with either "factor" (a square root of the covariance) or "probabilities".
    """
    state = posterior.state
    if state.unconstrained.coordinates:
        return None
    expressions: _StateExpressions | None = posterior.plan.query_cache.get_or_build(
        ("filtered state",), [posterior.binding], lambda: _build_state_expressions(posterior)
    )
    if expressions is None:
        return None
    if not expressions.gaussian_forms:
        return _compute_discrete_state(state, expressions)
    values = [state.data.evaluate_all(form) for form in expressions.gaussian_forms]
    affine_coefficients = np.array([np.concatenate([value.ravel() for value in row]) for row in values])
    padded_coefficients = np.vstack([affine_coefficients[:, 1:].T, np.zeros((len(affine_coefficients),) * 2)])
    factor = np.asarray(np.linalg.qr(padded_coefficients, mode="r")).T
    return InitialStateSchema(expressions.shapes), {"mean": affine_coefficients[:, 0], "factor": factor}


def _compute_discrete_state(
    state: PosteriorState, expressions: _StateExpressions
) -> tuple[InitialStateSchema, dict[str, Array]] | None:
    """Return the joint probabilities of a discrete state, whose elements are encoded as one mixed-radix integer."""
    scalars = expressions.scalars
    support_sizes = [node.bounds[1] - node.bounds[0] + 1 if node.placeholders else 1.0 for node in scalars]
    if not math.prod(support_sizes) <= MAX_DISCRETE_STATES:
        return None
    strides = {node: math.prod(support_sizes[index + 1 :]) for index, node in enumerate(scalars) if node.placeholders}
    joint_code = add_n([(node - node.bounds[0]) * stride for node, stride in strides.items()])
    marginal = Marginal(state, joint_code, "the state", None, None)
    has_duplicates = len(strides) < sum(bool(node.placeholders) for node in scalars)
    if has_duplicates or not marginal.scalar_marginals[0].is_integer:
        return None
    probabilities = marginal.pmf(np.arange(math.prod(support_sizes)))
    if not probabilities.min() > MIN_STATE_PROBABILITY:
        return None
    outcomes = tuple(
        range(int(node.bounds[0]), int(node.bounds[1]) + 1) if node.placeholders else None for node in scalars
    )
    mean = np.array([0.0 if node.placeholders else state.data.evaluate(node).item() for node in scalars])
    return InitialStateSchema(expressions.shapes, outcomes), {"mean": mean, "probabilities": probabilities}
