"""Content digests of graph nodes, which identify sufficient statistics and coordinates in saved files.

A digest must be the same in every process, on every machine and in every release. It is therefore computed from the
serialized names in this module, which saved format 1 fixes, and never from the name of a Python class or function.
Digests also depend on how each log density is written, and on the simplification rules of the operations.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

from posteriori.compiler.graph.node import Node, PlateIndicesKey, walk_graph
from posteriori.compiler.graph.plates import Plate, PlateKind, Scope
from posteriori.distributions.custom_density import DensityFormula
from posteriori.distributions.numeric_ops import BisectionProblem
from posteriori.errors import SourceSpan
from posteriori.modeling.binding.input_keys import InputKey, InputKind

# The significant digits of a constant that enter a digest. They are fewer than a double has, because machines differ in
# the last bit of a logarithm.
DIGEST_SIGNIFICANT_DIGITS = 12
# The significant decimal digits that identify a double uniquely, for full-precision digests.
DOUBLE_SIGNIFICANT_DIGITS = 17
# The number of hexadecimal characters that are kept of a SHA-256 digest.
DIGEST_HEX_LENGTH = 24

# The commutative operations whose arguments are sorted before hashing. Saved format 1 fixes this set.
_SORTED_ARGUMENT_OPERATIONS = frozenset({"add", "mul", "minimum", "maximum", "equal"})
# The serialized name of an operation that is not listed is its name in the operation table.
_SERIALIZED_OPERATION_NAMES = {
    "multiply_no_nan": "weigh",
    "less_equal": "at_most",
    "broadcast_plate": "spread",
    "broadcast_shape": "fill",
    "take": "pick",
    "sum_elements": "sum_entries",
    "max_elements": "max_entries",
    "qr_r": "triangle",
    "partial_qr": "sweep",
    "concatenate": "join",
    "slice_block": "part",
    "stacked_qr_r": "pooled",
    "least_squares_factor": "root",
    "segment_qr_r": "segment_triangle",
    "placeholder": "unknown",
    "bisection": "search",
}
_SERIALIZED_SCOPES = {Scope.FITTED: "", Scope.PREDICTED: "new "}


class _Verbatim(str):
    """Text that `ascii` does not quote."""

    def __repr__(self) -> str:
        return str(self)


def get_serialized_operation_name(node: Node) -> str:
    """Return the name under which the operation of `node` appears in saved files."""
    return _SERIALIZED_OPERATION_NAMES.get(node.op, node.op)


def _serialize_plate(plate: Plate) -> str:
    scope = _SERIALIZED_SCOPES[plate.scope]
    if plate.kind is PlateKind.LEVELS:
        return f"{scope}levels of {plate.label}"
    if plate.kind is PlateKind.ROWS:
        return f"{scope}rows {plate.label}" if isinstance(plate.label, int) else "rows of the stream"
    return str(plate.label)


def _serialize_input_key(key: InputKey) -> tuple[Any, ...]:
    scope = _SERIALIZED_SCOPES[key.scope]
    return {
        InputKind.COLUMN: (scope, "column", key.name),
        InputKind.FILLED_COLUMN: (scope, "filled", key.name),
        InputKind.PRESENCE_MASK: (scope, "present", key.name),
        InputKind.LABEL_MATCH: (scope, "matches", key.name, *key.labels),
        InputKind.OUTCOME_INDEX: (scope, "outcome", key.name, key.labels, key.allows_missing),
        InputKind.ROW_WEIGHT: ("weight",),
        InputKind.AGGREGATE: ("reduction", key.name),
        InputKind.LEVEL_INDEX: (scope, "codes", key.factor, key.level_index),
        InputKind.FITTED_LEVEL_INDEX: (scope, "fitted_codes", key.factor, key.level_index),
        InputKind.LEVEL_VALUE: (scope, "by_level", key.factor, key.node and _serialize(key.node.attr), key.name),
        InputKind.SUPPLIED: (scope, "supplied", key.name),
    }[key.kind]


def _serialize_expression(node: Node) -> _Verbatim:
    """Write `node` in prefix notation, as saved format 1 does for an expression inside an `attr`."""
    if not node.args:
        return _Verbatim(_serialize(node.attr))
    return _Verbatim(f"{get_serialized_operation_name(node)}({', '.join(map(_serialize_expression, node.args))})")


def _serialize(attribute: Any) -> Any:
    """Convert the `attr` of a node to the nested tuple whose text enters the digest."""
    match attribute:
        case InputKey():
            return _serialize_input_key(attribute)
        case PlateIndicesKey(plate):
            return "positions", _serialize_plate(plate)
        case Plate():
            return _serialize_plate(attribute)
        case Scope():
            return _SERIALIZED_SCOPES[attribute]
        case SourceSpan(source, start, end):
            return _Verbatim(f"Span(source={source!r}, start={start}, end={end})")
        case BisectionProblem(residual, variable, inputs, is_integer):
            serialized_inputs = tuple(map(_serialize_expression, inputs))
            return _Verbatim(
                f"_Search(excess={_serialize_expression(residual)}, sought={_serialize_expression(variable)}, "
                f"inputs={serialized_inputs}, whole={is_integer})"
            )
        case DensityFormula(log_density=log_density):
            return "formula", _compute_digests([log_density], DIGEST_SIGNIFICANT_DIGITS)[log_density]
        case tuple():
            return tuple(map(_serialize, attribute))
    return attribute


def _compute_digests(roots: list[Node], significant_digits: int) -> dict[Node, str]:
    """Return the SHA-256 Merkle digest of every node under `roots`."""
    digests: dict[Node, str] = {}
    for node in walk_graph(roots):
        argument_digests = [digests[arg] for arg in node.args]
        if node.op in _SORTED_ARGUMENT_OPERATIONS:
            argument_digests.sort()
        if node.op == "constant":
            attribute = [f"{value:.{significant_digits}g}" for value in node.attr.flat]
        else:
            attribute = _serialize(node.attr)
        shape = [int(length) for length in node.shape]
        text = ascii((get_serialized_operation_name(node), attribute, shape, argument_digests))
        digests[node] = hashlib.sha256(text.encode()).hexdigest()[:DIGEST_HEX_LENGTH]
    return digests


def index_by_digest(nodes: Iterable[Node]) -> dict[str, Node]:
    """Return the nodes by the keys that saved files use: `<operation>-<digest>-<occurrence>`.

    Nodes that differ only beyond `DIGEST_SIGNIFICANT_DIGITS` share a digest. They are numbered in the order of
    their full-precision digests.
    """
    nodes = list(dict.fromkeys(nodes))
    digests = _compute_digests(nodes, DIGEST_SIGNIFICANT_DIGITS)
    exact_digests = _compute_digests(nodes, DOUBLE_SIGNIFICANT_DIGITS)
    occurrence_counts: Counter[str] = Counter()
    nodes_by_key = {}
    for node in sorted(nodes, key=lambda node: (digests[node], exact_digests[node])):
        digest = digests[node]
        occurrence_counts[digest] += 1
        nodes_by_key[f"{get_serialized_operation_name(node)}-{digest}-{occurrence_counts[digest]}"] = node
    return nodes_by_key
