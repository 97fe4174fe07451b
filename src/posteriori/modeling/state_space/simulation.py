"""Rewrite unobserved recurrent variables for ancestral sampling, as functions of independent innovations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from posteriori.compiler.graph.array_ops import broadcast, dot, transpose
from posteriori.compiler.graph.elementwise import add_n, exp
from posteriori.compiler.graph.node import Node, substitute, substitute_all
from posteriori.compiler.runtime.scan import resolve_recurrences
from posteriori.distributions import Distribution, Logistic, LogNormal, MultivariateNormal, Normal
from posteriori.errors import InferenceError
from posteriori.modeling.problem.problem import Variable, make_variable
from posteriori.modeling.state_space.transition import extract_transition, group_by_recurrence, is_recurrent
from posteriori.utils.lazy_import import LazyModule

if TYPE_CHECKING:
    from posteriori.modeling.state_space import hmm
else:
    hmm = LazyModule("posteriori.modeling.state_space.hmm")


def build_generative_form(variables: Sequence[Variable]) -> tuple[list[Variable], dict[Node, Node]]:
    """Return acyclic variables in topological order, and the recurrent variables as expressions in them."""
    earlier_nodes: set[Node] = set()
    all_nodes = {variable.node for variable in variables}
    for variable in variables:
        if not variable.parents & all_nodes <= earlier_nodes:
            break
        earlier_nodes.add(variable.node)
    else:
        return list(variables), {}
    acyclic_variables: list[Variable] = []
    back_substitutions: dict[Node, Node] = {}
    for component in group_by_recurrence(variables):
        group = [variable.substitute(back_substitutions) for variable in component]
        new_variables, new_substitutions = (
            (_build_markov_path(group) or _build_innovation_form(group)) if is_recurrent(group) else (group, {})
        )
        acyclic_variables = acyclic_variables + new_variables
        back_substitutions = back_substitutions | new_substitutions
    return acyclic_variables, back_substitutions


def _build_markov_path(group: list[Variable]) -> tuple[list[Variable], dict[Node, Node]] | None:
    """Replace `group` by one Markov path variable, or return None unless it has a small finite state space."""
    if not all(map(hmm.get_state_range, group)):
        return None
    model = hmm.build_hmm(
        group, add_n([variable.distribution.guarded_log_density(variable.node) for variable in group])
    )
    if model is None:
        return None
    transitions = [
        {state: exp(log_probability) for state, log_probability in row.items()} for row in model.log_transitions
    ]
    path = hmm.make_path_variable(group, transitions)
    return [path], hmm.decode_path(group, model.state_values, path.node)


def _reparameterize_variable(variable: Variable, distribution: Distribution) -> tuple[Variable, Node]:
    """Return a standard noise variable, and `variable` as a function of it (non-centered parameterization).

    Gaussian families use a location and a scale. Others use the quantile function, with logistic noise as the logit.
    """
    is_gaussian = isinstance(distribution, Normal | LogNormal | MultivariateNormal)
    noise_distribution = Normal(0, 1) if is_gaussian else Logistic(0, 1)
    noise = make_variable(
        variable.name, ("innovation", variable.node.attr), noise_distribution, variable.node.plate, variable.node.shape
    )
    if isinstance(distribution, MultivariateNormal):
        value = (
            distribution.mean + dot(transpose(distribution.cholesky_factor), noise.node)
            if len(variable.node.shape) == 1
            else None
        )
    elif is_gaussian:
        location, scale = distribution.parameter_nodes
        value = (
            location + scale * noise.node if isinstance(distribution, Normal) else exp(location + scale * noise.node)
        )
    else:
        value = distribution.quantile_from_logit(noise.node)
    if value is None:
        cause = (
            f"{variable.name} depends on earlier rows, "
            f"and its {distribution.name} distribution cannot be sampled in a recurrence"
        )
        raise InferenceError(cause, fix=f"Use Normal states in the recurrence, and derive {variable.name} from them.")
    return noise, value


def _build_innovation_form(group: list[Variable]) -> tuple[list[Variable], dict[Node, Node]]:
    """Return an innovation for each variable of `group`, and the variables as recurrences driven by them."""
    plate = group[0].node.required_plate
    parameters = [node for variable in group for node in variable.distribution.parameter_nodes]
    transition_form = extract_transition(parameters, [variable.node for variable in group], plate)
    assert transition_form, "the translator rejects recurrences that have no transition form"
    row_parameters = dict(zip(parameters, transition_form.roots))
    noise_variables = []
    values: dict[Node, Node] = {}
    for variable in group:
        noise, value = _reparameterize_variable(
            variable, variable.distribution.map_parameters(row_parameters.__getitem__)
        )
        noise_variables.append(noise)
        values[variable.node] = broadcast(substitute(value, values), plate, variable.node.shape)
    states = resolve_recurrences(
        {
            key: carry._replace(next_value=substitute(carry.next_value, values))
            for key, carry in transition_form.carries.items()
        },
        plate,
    )
    recurrences = dict(zip(transition_form.recurrences, substitute_all(transition_form.recurrences.values(), values)))
    return noise_variables, dict(
        zip([*values, *recurrences], substitute_all([*values.values(), *recurrences.values()], states))
    )
