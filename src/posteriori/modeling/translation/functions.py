"""The operators and built-in functions of the notation. A new function is one entry in `BUILTINS`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from posteriori.compiler.graph import elementwise as ew
from posteriori.compiler.graph.array_ops import (
    broadcast,
    count_rows,
    cumsum,
    cumsum_rows,
    expand_dims,
    logsumexp,
    max_elements,
    max_rows,
    sum_elements,
    sum_rows,
)
from posteriori.compiler.graph.node import Node, constant, make_data_leaf
from posteriori.errors import DataError, ModelError, WeightedLatentError, find_closest_name
from posteriori.modeling.binding.input_keys import InputKey, InputKind
from posteriori.modeling.notation.parser import Expression
from posteriori.modeling.problem.conditions import cast_to_indicator
from posteriori.modeling.translation.expressions import align_nodes, convert_to_vector
from posteriori.modeling.translation.recurrences import translate_prev_call

if TYPE_CHECKING:
    from posteriori.modeling.translation.translator import Translator

CallHandler = Callable[["Translator", Expression], Node]

OPERATORS: dict[str, Callable[..., Node]] = {
    "+": ew.add,
    "-": ew.sub,
    "*": ew.mul,
    "/": ew.div,
    "^": ew.power,
    "<": ew.less,
    "<=": ew.less_equal,
    ">": lambda a, b: ew.less(b, a),
    ">=": lambda a, b: ew.less_equal(b, a),
    "==": ew.equal,
    "!=": lambda a, b: 1 - ew.equal(a, b),
    "and": lambda a, b: cast_to_indicator(a) * cast_to_indicator(b),
    "or": lambda a, b: ew.maximum(cast_to_indicator(a), cast_to_indicator(b)),
    "not": lambda a: 1 - cast_to_indicator(a),
    "negate": ew.neg,
}
UNARY_FUNCTIONS: dict[str, Callable[..., Node]] = {
    "exp": ew.exp,
    "log": ew.log,
    "log10": lambda x: ew.log(x) / math.log(10),
    "log1p": ew.log1p,
    "expm1": ew.expm1,
    "sqrt": ew.sqrt,
    "abs": ew.absolute,
    "floor": ew.floor,
    "sin": ew.sin,
    "cos": ew.cos,
    "tan": ew.tan,
    "atan": ew.atan,
    "tanh": ew.tanh,
    "logistic": ew.logistic,
    "logit": lambda p: ew.log(p) - ew.log1p(-p),
}
AGGREGATE_FUNCTIONS = ("sum", "mean", "std", "min", "max")


def _translate_arguments(translator: Translator, call: Expression) -> list[Node]:
    return align_nodes(translator, list(map(translator.translate_expression, call.args)), call.span)


def _make_elementwise_handler(function: Callable[..., Node]) -> CallHandler:
    return lambda translator, call: function(*_translate_arguments(translator, call))


def _dispatch_aggregate(translator: Translator, call: Expression) -> Node:
    return translator.translate_aggregate(call)


# For each built-in function, the handler for each number of arguments that it accepts.
BUILTINS: dict[str, dict[int, CallHandler]] = {
    **{name: {1: _make_elementwise_handler(function)} for name, function in UNARY_FUNCTIONS.items()},
    "min": {1: _dispatch_aggregate, 2: _make_elementwise_handler(ew.minimum)},
    "max": {1: _dispatch_aggregate, 2: _make_elementwise_handler(ew.maximum)},
    "where": {3: _make_elementwise_handler(ew.where)},
    "sum": {1: _dispatch_aggregate},
    "mean": {1: _dispatch_aggregate},
    "std": {1: _dispatch_aggregate},
    "softmax": {1: lambda translator, call: translator.translate_softmax(call)},
    "cumsum": {1: lambda translator, call: translator.translate_cumsum(call)},
    "prev": {2: translate_prev_call},
}


def register_function(name: str, build: Callable[..., Node], argument_count: int = 1) -> None:
    """Make `build`, an elementwise function of nodes, callable as `name` in every model that is parsed afterwards."""
    if name in BUILTINS:
        raise ValueError(f"a function named {name!r} is already registered")
    BUILTINS[name] = {argument_count: _make_elementwise_handler(build)}


def translate_call(translator: Translator, call: Expression) -> Node:
    """Translate a call of a distribution, a traced Python function or a built-in function."""
    name, parsed_model = call.value, translator.parsed_model
    if name in parsed_model.distributions:
        return translator.translate_noise(call)
    if name in parsed_model.traced_functions:
        from posteriori.modeling.translation.tracing import apply_trace

        return apply_trace(parsed_model.traced_functions[name], call, _translate_arguments(translator, call))
    if name not in BUILTINS:
        raise parsed_model.make_unknown_function_error(call)
    if any(call.keywords):
        raise ModelError(f"{name} takes only positional arguments", at=call.span)
    handlers = BUILTINS[name]
    if len(call.args) not in handlers:
        arity = max(handlers)
        raise ModelError(f"{name} takes {arity} argument{'s' * (arity > 1)}, not {len(call.args)}", at=call.span)
    return handlers[len(call.args)](translator, call)


def make_undefined_name_error(translator: Translator, expression: Expression) -> DataError:
    """Return the error for a name that is neither defined nor in the data, such as an uncalled function."""
    name, parsed_model, binding = expression.value, translator.parsed_model, translator.binding
    known_names = [*parsed_model.statements, *binding.layouts, *binding.unused_names]
    if name in binding.unused_names and name not in parsed_model.names:
        cause = f"{name} is in the data, but the fit did not keep it, because the model does not use it"
        return DataError(cause, at=expression.span, fix=f"Use {name} in the model, as in a line `result = ...`.")
    if name in (*BUILTINS, *parsed_model.distributions) and name != "floor":  # floor is also a common column name
        fix = f"To call it, write {name}(...)."
    elif closest_name := find_closest_name(name, (other for other in known_names if other != name)):
        fix = f"Did you mean {closest_name}? If not, define {name} or add it to the data."
    else:
        fix = f"Define {name} or add it to the data."
    return DataError(f"{name} is not defined and is not in the data", at=expression.span, fix=fix)


def translate_aggregate_call(translator: Translator, call: Expression) -> Node:
    """Translate an aggregate such as `mean(x)`. An aggregate of data rows becomes a data leaf, which can be frozen."""
    operand = translator.translate_expression(call.args[0])
    if operand.plate and operand.shape and not operand.placeholders and call.value in ("mean", "std"):
        fix = "Give the columns one by one, or centre the matrix beforehand."
        raise ModelError(f"{call.value} of a matrix could reduce over its rows or its columns", at=call.span, fix=fix)
    has_row_latents = operand.plate and any(node.plate == operand.plate for node in operand.placeholders)
    if has_row_latents and not operand.shape and translator.binding.has_counts(operand.plate):
        raise WeightedLatentError.for_name(call.span.text)  # each occurrence of a row has an independent value
    may_be_weighted = operand.plate or (not operand.placeholders and operand.op != "constant")
    result = build_aggregate(
        call.value, operand, translator.make_weight_input(operand.plate) if may_be_weighted else None
    )
    if result.placeholders or operand.shape or result.op == "constant":
        return result
    return make_data_leaf(
        InputKey(
            InputKind.AGGREGATE, translator.parsed_model.format_canonical(call), translator.binding.scope, node=result
        )
    )


def build_aggregate(name: str, operand: Node, weight: Node | None) -> Node:
    """Reduce `operand` over its last element axis, or else over its plate with the frequency weights `weight`."""
    if name in ("min", "max"):
        signed_operand = operand if name == "max" else -operand
        if operand.shape:
            signed_maximum = max_elements(signed_operand)
        else:
            signed_maximum = max_rows(ew.where(weight, signed_operand, -math.inf) if weight else signed_operand)
        return signed_maximum if name == "max" else -signed_maximum

    def sum_terms(terms: Node) -> Node:
        return (
            sum_elements(terms) if operand.shape else sum_rows(ew.multiply_no_nan(weight, terms) if weight else terms)
        )

    if name == "sum":
        return sum_terms(operand)
    if operand.shape:
        term_count = constant(operand.shape[-1])
    elif operand.plate:
        term_count = sum_rows(broadcast(weight, operand.plate, ())) if weight else count_rows(operand.plate)
    else:
        term_count = weight or constant(1)
    mean = sum_terms(operand) / term_count
    if name == "mean":
        return mean
    deviations = operand - (expand_dims(mean) if operand.shape else mean)
    return ew.sqrt(sum_terms(ew.square(deviations)) / (term_count - 1))


def translate_softmax_call(translator: Translator, call: Expression) -> Node:
    """Translate `softmax(x)` as exp(x - logsumexp(x)). An operand without elements is normalized over its plate."""
    with translator.enter_softmax():
        logits = translator.translate_expression(call.args[0])
    if not logits.shape and not logits.plate:
        raise ModelError("softmax takes a vector", at=call.span)
    if not logits.shape:
        logits = convert_to_vector(translator, logits)
    return ew.exp(ew.minimum(logits - expand_dims(logsumexp(logits)), 0))


def translate_cumsum_call(translator: Translator, call: Expression) -> Node:
    """Translate `cumsum(x)` over elements, or else over rows. A scalar operand is first repeated in every row."""
    operand = translator.translate_expression(call.args[0])
    if operand.shape:
        return cumsum(operand)
    if not operand.plate:
        operand = broadcast(operand, translator.find_broadcast_plate(translator.current_statement), ())
    if translator.make_weight_input(operand.plate) and translator.binding.counts_column:
        raise ModelError("cumsum over rows is undefined when rows are counted", at=call.span)
    return cumsum_rows(operand) if operand.plate else operand
