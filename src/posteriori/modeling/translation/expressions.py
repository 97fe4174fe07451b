"""Broadcasting over plates and element axes, and the translation of lists, label comparisons and matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from posteriori.compiler.graph.array_ops import matmul, stack, take, to_rows, to_vector
from posteriori.compiler.graph.elementwise import equal
from posteriori.compiler.graph.node import Node, make_plate_indices, walk_graph
from posteriori.compiler.graph.plates import Plate, is_row_plate
from posteriori.errors import DataError, ModelError, SourceSpan, suggest_name
from posteriori.modeling.binding.input_keys import InputKey, InputKind, get_input_kind
from posteriori.modeling.notation.parser import COMPARISONS, Expression

if TYPE_CHECKING:
    from posteriori.modeling.translation.translator import Translator

# The maximum number of elements in a vector or matrix, which bounds the memory that a short model text can request.
MAX_ELEMENTS = 1_000_000
# The maximum number of element axes of a value in a model.
MAX_AXES = 16
# The maximum number of valid labels listed in the error for an unknown label.
MAX_LISTED_LABELS = 8


def check_shape(shape: Sequence[int], subject: str, span: SourceSpan) -> None:
    """Raise ModelError if `shape` has too many elements or axes."""
    if math.prod(shape) > MAX_ELEMENTS:
        raise ModelError(f"{subject} has {math.prod(shape):,} elements, and the limit is {MAX_ELEMENTS:,}", at=span)
    if len(shape) > MAX_AXES:
        raise ModelError(f"{subject} has {len(shape)} axes, and the limit is {MAX_AXES}", at=span)


def format_shape(shape: Sequence[int]) -> str:
    """Format a shape for a message, as in "3 by 2"."""
    return " by ".join(map(str, shape))


def align_nodes(
    translator: Translator, nodes: Sequence[Node], span: SourceSpan, ranks: Sequence[int] | None = None
) -> list[Node]:
    """Return `nodes` in a form that broadcasts elementwise, or raise an error that names the mismatch.

    The last `ranks[i]` axes of node i are core axes, which do not broadcast. A node without a plate that has an extra
    leading axis, as long as the row plate of the other nodes, is converted to one value per row.
    """
    ranks = ranks or [0] * len(nodes)
    plates = list(dict.fromkeys(node.plate for node in nodes if node.plate))
    if len(plates) > 1:
        first_description, second_description = map(translator.describe_plate, plates[:2])
        if all(map(is_row_plate, plates)):
            fix = "Columns that are used together must have the same length."
            raise DataError(f"{first_description} and {second_description} differ in length", at=span, fix=fix)
        raise ModelError(
            f"this mixes {first_description} with {second_description}",
            at=span,
            fix="Look levels up by row, as in a[county].",
        )

    aligned = list(nodes)
    if plates and _accepts_vectors_as_rows(translator, plates[0]):
        plate = plates[0]
        row_rank = max(len(node.shape) - rank for node, rank in zip(nodes, ranks) if node.plate)
        for index, (node, rank) in enumerate(zip(nodes, ranks)):
            has_extra_axis = not node.plate and len(node.shape) - rank > row_rank
            if has_extra_axis and translator.binding.has_length(plate, node.shape[0]):
                aligned[index] = to_rows(node, make_plate_indices(plate))

    batch_shapes = [node.shape[: len(node.shape) - rank] for node, rank in zip(aligned, ranks)]
    common_shape = max(batch_shapes, key=len, default=())
    for shape in batch_shapes:
        if shape != common_shape[len(common_shape) - len(shape) :]:
            cause = (
                f"vectors of {format_shape(common_shape)} and {format_shape(shape)} elements "
                "cannot be broadcast together"
            )
            raise ModelError(cause, at=span)
    return aligned


def _accepts_vectors_as_rows(translator: Translator, plate: Plate) -> bool:
    """Return True for a row plate, unless it holds observations or new rows and is used inside `softmax`."""
    if not is_row_plate(plate):
        return False
    if translator.softmax_values is None:
        return True
    layouts = translator.binding.layouts
    observed_plates = (layouts[name].plate for name in layouts if name in translator.parsed_model.statements)
    return not translator.binding.fitted and plate not in observed_plates


def convert_to_vector(translator: Translator, node: Node) -> Node:
    """Convert the plate of `node`, if it has one, to its leading element axis."""
    if not node.plate:
        return node
    length = translator.binding.get_plate_length(node.plate)
    if not 0 < length * node.size <= MAX_ELEMENTS:
        raise DataError(
            f"{translator.describe_plate(node.plate)} cannot be used as a vector of 1 to {MAX_ELEMENTS:,} elements"
        )
    return to_vector(node, length)


def translate_list(translator: Translator, expression: Expression) -> Node:
    """Stack the items of a list, or the values of a table, along a new leading axis."""
    items = list(map(translator.translate_expression, expression.args))
    if len({item.shape for item in items}) > 1:
        raise ModelError("the items of this list differ in length", at=expression.span)
    check_shape((len(items), *items[0].shape), "this list", expression.span)
    return stack(*align_nodes(translator, items, expression.span))


def translate_matrix_product(translator: Translator, expression: Expression) -> Node:
    """Translate `left @ right`, converting a plate to an element axis where the shapes require it."""
    span = expression.span
    left = translator.translate_expression(expression.args[0])
    right = translator.translate_expression(expression.args[1])
    is_data_matrix = is_row_plate(left.plate) and len(left.shape) == 1 and not left.placeholders
    if is_data_matrix and left.shape == right.shape and _is_shared_matrix(translator, left, right, span):
        left = convert_to_vector(translator, left)
    if left.plate and not left.shape and right.shape == (1,):
        return left * take(right, 0)  # a matrix with one column is bound as a column
    if not right.shape or (right.plate and not left.plate and left.shape[-1:] != right.shape):
        right = convert_to_vector(translator, right)
    if not left.shape:
        left = convert_to_vector(translator, left)
    if not left.shape or not right.shape or len(right.shape) > 2 or left.shape[-1] != right.shape[0]:
        column_count = left.shape[-1] if left.shape else 1
        element_count = right.shape[0] if right.shape else 1
        raise ModelError(
            f"the left operand of @ has {column_count} columns, but the right has {element_count} elements",
            at=span,
            fix="@ multiplies a matrix or vector by a vector with one element for each column.",
        )
    check_shape((*left.shape[:-1], *right.shape[1:]), "this product", span)
    return matmul(*align_nodes(translator, [left, right], span, [len(left.shape), len(right.shape)]))


def _is_shared_matrix(translator: Translator, left: Node, right: Node, span: SourceSpan) -> bool:
    """Return True if, in `left @ right`, the rows of `left` form one matrix that multiplies every row of `right`.

    Otherwise each row of `left` is paired with one row of `right`.
    """
    parsed_model, binding, statement = translator.parsed_model, translator.binding, translator.current_statement
    if statement is None or statement.name not in parsed_model.find_ancestors(parsed_model.multivariate_names):
        return False
    is_square = binding.has_length(left.required_plate, left.shape[0])
    if binding.is_grouped(left.plate) or not (is_row_plate(right.plate) or (parsed_model.is_recursive and is_square)):
        return False
    if statement.name in parsed_model.multivariate_names:
        lists = [subexpression for subexpression in statement.expression.walk() if subexpression.kind == "list"]
        is_list_item = any(literal.span.start < span.start < literal.span.end for literal in lists)
        return statement.expression.value == "MultivariateNormal" and not is_list_item
    return is_square or left.plate != right.plate


def translate_label_comparison(translator: Translator, expression: Expression) -> Node:
    """Translate `==` or `!=` between a quoted label and a column or categorical variable."""
    operand, label = sorted(expression.args, key=lambda arg: arg.kind == "text")
    if operand.kind == "name" and translator.is_data(operand.value):
        key = InputKey(InputKind.LABEL_MATCH, operand.value, translator.binding.scope, (label.value,))
        is_equal = translator.make_input(key, (0.0, 1.0))
    else:
        node = translator.translate_expression(operand)
        labels = require_outcome_labels(translator, node, operand)
        if label.value not in labels:
            raise make_unknown_label_error(label.value, labels, f"an outcome of {operand.span.text}", label.span)
        is_equal = equal(node, labels.index(label.value))
    return is_equal if expression.kind == "==" else 1 - is_equal


def require_outcome_labels(translator: Translator, node: Node, expression: Expression) -> tuple[str, ...]:
    """Return the outcome labels of `node`, the translation of `expression`, or raise ModelError if it has none."""
    labels = translator.get_outcome_labels(node)
    if not labels:
        fix = 'Name them as in Categorical({"fair": 0.9, "bent": 0.1}).'
        raise ModelError(f"{expression.span.text} has no named outcomes", at=expression.span, fix=fix)
    return labels


def make_unknown_label_error(label: Any, valid_labels: Sequence[Any], description: str, span: SourceSpan) -> ModelError:
    """Return the error "`label` is not `description`", with the closest valid label as a suggestion."""
    listed_labels = ", ".join(map(repr, list(valid_labels)[:MAX_LISTED_LABELS]))
    if len(valid_labels) > MAX_LISTED_LABELS:
        listed_labels += ", ..."
    fix = suggest_name(label, valid_labels, f"There are: {listed_labels}.")
    return ModelError(f"{label!r} is not {description}", at=span, fix=fix)


def make_misplaced_expression_error(expression: Expression) -> ModelError:
    """Return the error for a `|`, a table or a string literal that appears where a number is required."""
    if expression.kind == "|":
        fix = "Write `or`, or use post.given()."
        return ModelError("| joins columns only where levels are declared", at=expression.span, fix=fix)
    if expression.kind == "table":
        fix = 'Write it as in {"fair": 0.5, "bent": 0.8}[coin].'
        return ModelError("a table of names must be indexed", at=expression.span, fix=fix)
    return ModelError("text can only be compared with == or != or used as a label", at=expression.span)


def find_row_columns(roots: Sequence[Node]) -> set[str]:
    """Return the names of the columns that `roots` use row by row, and not only as a vector."""
    nodes = walk_graph(roots, lambda node: node.op != "to_vector")
    keys = [node.attr for node in nodes if node.plate and get_input_kind(node)]
    keys += [key.node.attr for key in keys if key.kind is InputKind.LEVEL_VALUE]
    ignored_kinds = (InputKind.PRESENCE_MASK, InputKind.FITTED_LEVEL_INDEX)
    return {name for key in keys if key.kind not in ignored_kinds for name in key.column_names}


def reject_absorbed_thresholds(expression: Expression) -> None:
    """Raise ModelError if a comparison has a threshold such as `1 - 1e-20`, whose small term is lost to rounding."""
    for comparison in expression.walk():
        for operand in comparison.args if comparison.kind in COMPARISONS else ():
            if operand.kind in ("+", "-") and all(arg.kind == "number" for arg in operand.args):
                small_term, large_term = sorted(abs(float(arg.value)) for arg in operand.args)
                if small_term and large_term in (large_term + small_term, large_term - small_term):
                    cause = (
                        f"the term {small_term:g} of this threshold is lost beside {large_term:g} in double precision"
                    )
                    raise ModelError(cause, at=operand.span, fix="Move the large term across, as in 1 - p < 1e-20.")
