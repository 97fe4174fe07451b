"""Translation of subscripts: an element or a row by its index, a level by its label, or a table value by its key."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from posteriori.compiler.graph.array_ops import gather, stack, take
from posteriori.compiler.graph.node import Node, constant, infer_plate, make_data_leaf
from posteriori.compiler.graph.plates import is_row_plate
from posteriori.errors import ModelError, SourceSpan
from posteriori.modeling.binding.input_keys import GroupingFactor, InputKey, InputKind, LevelIndex
from posteriori.modeling.notation.parser import Expression
from posteriori.modeling.notation.symbol_table import ROW, find_names
from posteriori.modeling.translation.checks import make_index_checks
from posteriori.modeling.translation.expressions import (
    align_nodes,
    convert_to_vector,
    make_unknown_label_error,
    require_outcome_labels,
    translate_list,
)

if TYPE_CHECKING:
    from posteriori.modeling.translation.translator import Translator


def translate_subscript(translator: Translator, expression: Expression) -> Node:
    """Translate `base[indices]`. Leading indices select a table key, level or row; the rest select elements."""
    base, *indices = expression.args
    span = expression.span
    if not indices:
        raise ModelError("these brackets must contain an index", at=span)
    if base.kind == "table":
        node = _select_table_value(translator, base, indices.pop(0))
    elif base.kind == "name" and (factor := translator.factors.get(base.value)):
        if len(indices) < len(factor):
            raise ModelError(f"{base.value} has levels on {len(factor)} axes, and needs an index for each", at=span)
        level_index = tuple(_translate_level_label(translator, index) for index in indices[: len(factor)])
        node = translator.translate_level(base.value, level_index, span)
        indices = indices[len(factor) :]
    else:
        node = translator.translate_expression(base)
        if indices[0].kind == "name" and indices[0].value == ROW and ROW not in translator.parsed_model.statements:
            indices = indices[1:]
        elif is_row_plate(node.plate) and (not node.shape or (base.kind == "name" and translator.is_data(base.value))):
            node = select_row(translator, node, indices.pop(0), base)

    for index in indices:
        if not node.shape:
            fix = "Declare a vector as in b[3] ~ ..."
            raise ModelError(f"{base.span.text} has no elements to index here", at=index.span, fix=fix)
        index_node = _translate_integer_index(translator, index, node.shape[0], base)
        align_nodes(translator, [node, index_node], span, [len(node.shape), len(index_node.shape)])
        if index_node.shape:
            node = stack(*(take(node, take(index_node, i)) for i in range(index_node.shape[0])))
        else:
            node = take(node, index_node)
    return node


def select_row(translator: Translator, node: Node, index: Expression, base: Expression) -> Node:
    """Return the row `index` of `node`, which is the translation of `base`."""
    if find_names(index):
        vector = convert_to_vector(translator, node)
        return take(vector, _translate_integer_index(translator, index, vector.shape[0], base))
    row_count = translator.binding.get_plate_length(node.required_plate)
    return gather(node, _translate_integer_index(translator, index, row_count, base))


def select_level(translator: Translator, name: str, index: LevelIndex, span: SourceSpan) -> Node:
    """Return the variable `name` at one literal level, or at the level that columns select in each row."""
    factor = translator.factors[name]
    if any(is_column for is_column, _ in index):
        level_codes = make_level_codes(translator, InputKind.LEVEL_INDEX, factor, index, span)
        return gather(translator.values[name], level_codes)
    label = index[0][1] if len(index) == 1 else tuple(label for _, label in index)
    level_code = translator.binding.find_level_index(factor, label)
    if level_code is None:
        raise make_unknown_label_error(label, translator.binding.get_levels(factor), f"a level of {name}", span)
    return gather(translator.values[name], level_code)


def make_level_codes(
    translator: Translator, kind: InputKind, factor: GroupingFactor, index: LevelIndex, span: SourceSpan
) -> Node:
    """Return the data leaf with the integer code of the level of `factor` that `index` selects in each row."""
    columns = [translator.make_column_input(name) for is_column, name in index if is_column]
    plate = infer_plate(*align_nodes(translator, columns, span))
    key = InputKey(kind, scope=translator.binding.scope, factor=factor, level_index=index)
    return make_data_leaf(key, plate, (), (-1.0, math.inf))


def _translate_integer_index(translator: Translator, index: Expression, size: int, base: Expression) -> Node:
    """Translate an index into an axis of length `size`, with a bounds check. Negative constants count from the end."""
    node = translator.translate_expression(index)
    if node.scalar_value is not None and -size <= node.scalar_value < 0:
        node = constant(node.scalar_value + size)
    translator.checks += make_index_checks(node, size, index.span, base.span.text)
    return node


def _translate_level_label(translator: Translator, index: Expression) -> tuple[bool, Any]:
    """Return (True, column name) or (False, literal label) for one axis of a level lookup."""
    if index.kind == "text":
        return False, index.value
    if index.kind == "name" and index.value not in translator.parsed_model.statements:
        translator.translate_name(index)  # raises if the column is missing
        return True, index.value
    number = None if find_names(index) else translator.translate_expression(index).scalar_value
    if number is None:
        fix = 'Write it as in a[county] or a["Anoka"].'
        raise ModelError("a level is looked up by a column or a label", at=index.span, fix=fix)
    return False, int(number) if number % 1 == 0 else number


def _select_table_value(translator: Translator, table: Expression, index: Expression) -> Node:
    """Translate `{key: value, ...}[index]`, where `index` is a label, a column or a categorical variable."""
    keys = table.value
    values = translate_list(translator, table)
    if index.kind == "text":
        if index.value not in keys:
            raise make_unknown_label_error(index.value, keys, "in the table", index.span)
        return take(values, keys.index(index.value))
    if index.kind == "name" and translator.is_data(index.value):
        index_node = translator.make_outcome_input(index.value, keys)
    else:
        index_node = translator.translate_expression(index)
        labels = require_outcome_labels(translator, index_node, index)
        if set(labels) != set(keys):
            cause = f"the table must name each outcome of {index.span.text}: {', '.join(labels)}"
            raise ModelError(cause, at=table.span)
        values = stack(*(take(values, keys.index(label)) for label in labels))
    align_nodes(translator, [values, index_node], table.span, [len(values.shape), 0])
    return take(values, index_node)
