"""Translation of `prev`, the value of a quantity in the previous row.

The lag of a known quantity is a shift of its rows. Any other lag is a placeholder until the statements have been
translated, and is then resolved into a shift or into the carry of a scan.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from posteriori.compiler.graph.array_ops import broadcast, gather
from posteriori.compiler.graph.node import Node, Shape, constant, make_placeholder, substitute, substitute_all
from posteriori.compiler.graph.plates import Plate, is_row_plate
from posteriori.compiler.runtime.scan import Carry, lag, resolve_recurrences
from posteriori.errors import ModelError, NotBatchableError
from posteriori.modeling.notation.parser import Expression, Statement
from posteriori.modeling.notation.symbol_table import ROW, find_names, get_outcome_labels
from posteriori.modeling.state_space.transition import extract_transition, group_by_recurrence, is_recurrent
from posteriori.modeling.translation.distribution_calls import get_batch_shape
from posteriori.modeling.translation.expressions import align_nodes, format_shape, make_unknown_label_error
from posteriori.modeling.translation.row_plates import infer_row_plate
from posteriori.modeling.translation.variables import register_noise

if TYPE_CHECKING:
    from posteriori.modeling.translation.translator import Translator


class PendingLag(NamedTuple):
    """A `prev` call whose lagged quantity is not translated yet, with the statement that contains it."""

    call: Expression
    statement: Statement | None
    initial_value: Node


def translate_prev_call(translator: Translator, call: Expression) -> Node:
    """Translate `prev(x, initial)`. Calls with equal text share one node, so a random initial value is drawn once."""
    key = tuple(map(translator.parsed_model.format_canonical, call.args))
    if key not in translator.lag_nodes:
        translator.lag_nodes[key] = _build_lag(translator, call)
    return translator.lag_nodes[key]


def _build_lag(translator: Translator, call: Expression) -> Node:
    """Return the shifted rows of the lagged quantity if it can be translated now, and a placeholder otherwise."""
    lagged, statements = call.args[0], translator.parsed_model.statements
    definition = statements.get(lagged.value) if lagged.kind == "name" else None
    labels = _find_lagged_labels(translator, lagged)
    is_known = all(translator.is_data(name) or name not in statements for name in find_names(lagged))
    if definition and labels and is_known:
        value = translator.make_outcome_input(definition.name, labels)
    elif is_known or not (translator.current_statement or translator.pending_lags):
        value = translator.translate_expression(lagged)
    else:
        value = None

    if value:
        plate, shape = value.plate, value.shape
    elif definition:
        plate, _, shape = translator.translate_axes(definition)
    else:
        plate, shape = None, ()
    plate = _resolve_lag_plate(translator, call, plate)
    initial_value = translator.translate_initial_value(call, shape, labels)

    if plate is None:
        node = broadcast(initial_value, None, shape or initial_value.shape)
    elif value:
        _check_initial_shape(initial_value, value, call)
        node = lag(broadcast(value, plate, shape), initial_value)
    else:
        node = make_placeholder(("previous", translator.binding.scope, call.span), plate, shape or initial_value.shape)
        translator.pending_lags[node] = PendingLag(call, translator.current_statement, initial_value)
    if labels and node.op != "constant":
        translator.labels[node] = labels
    return node


def _find_lagged_labels(translator: Translator, expression: Expression) -> tuple[str, ...] | None:
    """Return the outcome labels of the variable inside any number of nested `prev` calls, or None."""
    while expression.is_call(["prev"]):
        expression = expression.args[0]
    definition = translator.parsed_model.statements.get(expression.value) if expression.kind == "name" else None
    return get_outcome_labels(definition.expression) if definition else None


def _resolve_lag_plate(translator: Translator, call: Expression, plate: Plate | None) -> Plate | None:
    """Return the row plate along which `call` shifts, inferring it if `plate` is None."""
    statement, binding = translator.current_statement, translator.binding
    names = [*find_names(call.args[0]), statement.name if statement else ROW]
    plate = plate or next(filter(None, (infer_row_plate(translator, name) for name in names)), None)
    if plate and not is_row_plate(plate):
        raise _make_level_plate_error(translator, call, plate)
    if binding.has_counts(plate):
        fix = "Give one row for each step, without counts."
        raise ModelError("prev is undefined when rows are counted", at=call.span, fix=fix)
    if binding.is_grouped(plate):
        raise NotBatchableError
    return plate


def translate_initial_argument(
    translator: Translator, call: Expression, shape: Shape, labels: tuple[str, ...] | None
) -> Node:
    """Translate the second argument of `prev`: a label, a distribution or an expression."""
    lagged, initial = call.args
    if initial.kind == "text" and labels:
        if initial.value not in labels:
            raise make_unknown_label_error(initial.value, labels, f"an outcome of {lagged.span.text}", initial.span)
        return constant(labels.index(initial.value))
    for name, reference in find_names(initial).items():
        if (
            name in translator.parsed_model.statements
            and name not in translator.values
            and not translator.is_data(name)
        ):
            cause = f"the definitions are circular: the first value needs {name}, which follows from it"
            raise ModelError(cause, at=reference.span, fix=f"Observe {name}, or write the first value without it.")
    with translator.enter_initial_value():
        if not initial.is_call(translator.parsed_model.distributions):
            return _take_first_row(translator.translate_expression(initial), initial)
        distribution = translator.translate_distribution(initial).map_parameters(
            lambda node: _take_first_row(node, initial)
        )
        if distribution.labels and labels and distribution.labels != labels:
            fix = f"Name them in this order: {', '.join(labels)}."
            raise ModelError(f"these are not the outcomes of {lagged.span.text}", at=initial.span, fix=fix)
        draw_shape = get_batch_shape(distribution) + distribution.event_shape
        return register_noise(translator, initial.span, distribution, None, draw_shape or shape)


def _take_first_row(node: Node, initial: Expression) -> Node:
    """Return the first row of `node`, which must not vary by level or depend on per-row latent variables."""
    if (node.plate and not is_row_plate(node.plate)) or any(is_row_plate(latent.plate) for latent in node.placeholders):
        raise ModelError(
            "the initial value, before the first row, cannot depend on latent variables that vary by row",
            at=initial.span,
            fix="Give a number, a distribution, or a latent variable that all rows share.",
        )
    return gather(node, 0)


def _check_initial_shape(initial_value: Node, value: Node, call: Expression) -> None:
    if initial_value.shape and initial_value.shape != value.shape:
        raise ModelError(
            f"{call.args[0].span.text} has {format_shape(value.shape) or 'one'} elements per row, "
            f"but its first value has {format_shape(initial_value.shape)}",
            at=call.span,
        )


def resolve_pending_lags(translator: Translator, *nodes: Node) -> list[Node]:
    """Replace every lag placeholder by a scan or a shift, in the translator's state and in the returned `nodes`."""
    carries: dict[Node, Carry] = {}
    # Translating a lagged quantity can add placeholders.
    while unresolved := [placeholder for placeholder in translator.pending_lags if placeholder not in carries]:
        carries[unresolved[0]] = _build_carry(translator, unresolved[0])
    if not carries:
        return list(nodes)
    pending_lags = translator.pending_lags
    translator.pending_lags = {}

    replacements: dict[Node, Node] = {}
    for plate in dict.fromkeys(placeholder.required_plate for placeholder in carries):
        plate_carries = {placeholder: carry for placeholder, carry in carries.items() if placeholder.plate == plate}
        transition = extract_transition([carry.next_value for carry in plate_carries.values()], plate_carries, plate)
        if transition is None:
            raise _make_lookahead_error(pending_lags[next(iter(plate_carries))].call)
        plate_carries = {
            placeholder: carry._replace(next_value=root)
            for (placeholder, carry), root in zip(plate_carries.items(), transition.roots)
        }
        replacements |= resolve_recurrences(plate_carries | transition.carries, plate)
    _substitute_lags(translator, replacements)

    groups = group_by_recurrence(translator.variables)
    translator.variables = [variable for group in groups for variable in group]
    for group in filter(is_recurrent, groups):
        group_nodes = [variable.node for variable in group]
        plates = {node.plate for node in group_nodes}
        parameters = [node for variable in group for node in variable.distribution.parameter_nodes]
        if len(plates) > 1 or not extract_transition(parameters, group_nodes, group_nodes[0].required_plate):
            dependent_calls = (
                pending.call
                for placeholder, pending in pending_lags.items()
                if not replacements[placeholder].placeholders.isdisjoint(group_nodes)
            )
            raise _make_lookahead_error(next(dependent_calls))
    return substitute_all(nodes, replacements)


def _build_carry(translator: Translator, placeholder: Node) -> Carry:
    """Translate the quantity that `placeholder` lags, and pair it with its initial value."""
    call, statement, initial_value = translator.pending_lags[placeholder]
    lagged = call.args[0]
    with translator.enter_statement(statement or Statement("=", "", (), call, call.span)):
        translator.define_names(find_names(lagged))
        value = translator.translate_expression(lagged)
    if value.plate and not is_row_plate(value.plate):
        raise _make_level_plate_error(translator, call, value.plate)
    value = align_nodes(translator, [value, make_placeholder("a row", placeholder.plate)], call.span)[0]
    _check_initial_shape(initial_value, value, call)
    if value.shape != placeholder.shape:
        fix = "Give the first value as a list with as many elements."
        raise ModelError(f"{lagged.span.text} has {value.size} elements per row, not one", at=call.span, fix=fix)
    return Carry(value, initial_value)


def _substitute_lags(translator: Translator, replacements: dict[Node, Node]) -> None:
    """Apply `replacements` to everything translated so far."""
    translator.values = dict(zip(translator.values, substitute_all(translator.values.values(), replacements)))
    translator.lag_nodes = dict(zip(translator.lag_nodes, substitute_all(translator.lag_nodes.values(), replacements)))
    translator.variables = [variable.substitute(replacements) for variable in translator.variables]
    translator.observations = [observation.substitute(replacements) for observation in translator.observations]
    translator.checks = [check._replace(value=substitute(check.value, replacements)) for check in translator.checks]
    translator.labels |= {
        replacements[node]: labels for node, labels in translator.labels.items() if node in replacements
    }


def _make_level_plate_error(translator: Translator, call: Expression, plate: Plate) -> ModelError:
    return ModelError(
        f"prev needs one value per row, but {call.args[0].span.text} has a value for each of "
        f"{translator.describe_plate(plate)}",
        at=call.span,
        fix="Declare the state variable as in x[row] ~ ..., with the rows in order.",
    )


def _make_lookahead_error(call: Expression) -> ModelError:
    return ModelError(
        f"the definitions are circular: {call.args[0].span.text} depends on its own later rows",
        at=call.span,
        fix="Within a recursion, use no sum, mean or index over its own rows.",
    )
