"""The immutable, hash-consed node type of the expression graph, the operation table, and graph traversals.

A node has a `plate` (an axis of rows or levels, or None) and a `shape` (its element axes). Its value is an array of
shape `(*shape, row_count, point_count, batch_size)`, so NumPy broadcasting aligns scalars, vectors, data columns,
evaluation points and batch elements. Each of the last three axes has length 1 if the value is constant along it.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from posteriori.compiler.graph.plates import Plate
from posteriori.compiler.graph.traits import DEFAULT_TRAITS, SMOOTH_POLYNOMIAL, Traits
from posteriori.options import check_active_deadline

Shape: TypeAlias = tuple[int, ...]
Bounds: TypeAlias = tuple[float, float]
NodeLike: TypeAlias = "Node | float"

SMALLEST_POSITIVE = 5e-324  # the smallest subnormal double: the lower bound of a strictly positive value
UNBOUNDED: Bounds = (-math.inf, math.inf)
# The bounds of a value that may be NaN.
UNDEFINED_BOUNDS: Bounds = (math.nan, math.nan)


@dataclass(frozen=True)
class Operation:
    """An entry of the operation table. Create one with `register_operation` or `register_elementwise`.

    Attributes
    ----------
    evaluate
        The NumPy implementation, `evaluate(*argument_values)`. A node's `attr`, if it has one, is passed last.
    build
        The constructor, `build(*argument_nodes)`, which may simplify. A node's `attr`, if it has one, is passed last.
    bounds_rule
        Maps the bounds of the arguments to bounds of the result. Without it, the result is unbounded.
    partials
        For an elementwise operation, `partials(result, *arguments)` returns the derivative in each argument.
    pullback
        For any other operation, `pullback(result, adjoint, argument_index)` returns the vector-Jacobian product.
    traits
        The mathematical properties that graph analyses may rely on.
    is_elementwise
        Whether each result element depends only on the corresponding elements of the broadcast arguments.
    is_linear
        Whether the operation is linear in its first argument, and any other arguments are indices.
    """

    evaluate: Callable[..., Any]
    build: Callable[..., Node]
    bounds_rule: Callable[..., Bounds] | None = None
    partials: Callable[..., tuple[NodeLike | None, ...]] | None = None
    pullback: Callable[[Node, Node, int], Node] | None = None
    traits: Traits = DEFAULT_TRAITS
    is_elementwise: bool = False
    is_linear: bool = False


OPERATIONS: dict[str, Operation] = {}


def add_operation(name: str, operation: Operation) -> None:
    """Add `operation` to the table. Nodes and saved digests refer to it by `name`, so a name is never reused."""
    if name in OPERATIONS:
        raise ValueError(f"an operation named {name!r} is already registered")
    OPERATIONS[name] = operation


class Node:
    """A node of the expression graph. Structurally equal nodes are one object, so `is` and `==` agree.

    `op` names the operation and `args` are its arguments. `attr` is a static parameter, the key of a leaf or the value
    of a constant. `bounds` contains every value, and `placeholders` are the placeholder leaves that it depends on.
    """

    __slots__ = ("__weakref__", "args", "attr", "op", "plate", "bounds", "shape", "traits", "placeholders")
    __array_ufunc__ = None  # makes NumPy defer to `__rmul__` in `np.float64(2) * node`

    op: str
    args: tuple[Node, ...]
    attr: Any
    plate: Plate | None
    shape: Shape
    bounds: Bounds
    traits: Traits
    placeholders: frozenset[Node]

    @property
    def scalar_value(self) -> float | None:
        """The value, if this is a scalar constant."""
        return float(self.attr) if self.op == "constant" and not self.shape else None

    @property
    def required_plate(self) -> Plate:
        """The plate of a node that is known to have one."""
        assert self.plate is not None, f"a node of the operation {self.op} has no plate"
        return self.plate

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        if not self.args:
            return str(self.attr)
        return f"{self.op}({', '.join(map(repr, self.args))})"

    def __add__(self, other: NodeLike) -> Node:
        return OPERATIONS["add"].build(self, other)

    def __radd__(self, other: NodeLike) -> Node:
        return OPERATIONS["add"].build(other, self)

    def __sub__(self, other: NodeLike) -> Node:
        return OPERATIONS["sub"].build(self, other)

    def __rsub__(self, other: NodeLike) -> Node:
        return OPERATIONS["sub"].build(other, self)

    def __mul__(self, other: NodeLike) -> Node:
        return OPERATIONS["mul"].build(self, other)

    def __rmul__(self, other: NodeLike) -> Node:
        return OPERATIONS["mul"].build(other, self)

    def __truediv__(self, other: NodeLike) -> Node:
        return OPERATIONS["div"].build(self, other)

    def __rtruediv__(self, other: NodeLike) -> Node:
        return OPERATIONS["div"].build(other, self)

    def __pow__(self, other: NodeLike) -> Node:
        return OPERATIONS["power"].build(self, other)

    def __neg__(self) -> Node:
        return OPERATIONS["neg"].build(self)


_interned_nodes: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()
_intern_lock = threading.RLock()
_NO_PLACEHOLDERS: frozenset[Node] = frozenset()


def _intern(
    key: Hashable, op: str, args: tuple[Node, ...], attr: Any, plate: Plate | None, shape: Shape, bounds: Bounds
) -> Node:
    """Create a node and store it under `key`, or return the node that another thread stored first."""
    node = Node()
    node.op, node.args, node.attr, node.plate, node.shape, node.bounds = op, args, attr, plate, shape, bounds
    node.traits = OPERATIONS[op].traits if args else SMOOTH_POLYNOMIAL
    placeholders = frozenset((node,)) if op == "placeholder" else _NO_PLACEHOLDERS
    for arg in args:
        if not arg.placeholders <= placeholders:
            placeholders = placeholders | arg.placeholders if placeholders else arg.placeholders
    node.placeholders = placeholders
    with _intern_lock:
        return _interned_nodes.setdefault(key, node)


def constant(value: Any) -> Node:
    """Return the constant node for a number, or for an array whose axes become the element axes."""
    if isinstance(value, float | int) or np.ndim(value) == 0:
        number = float(value)
        key: Hashable = number.hex()
        return _interned_nodes.get(key) or _intern(key, "constant", (), np.float64(number), None, (), (number, number))
    array = np.array(value, dtype=float)
    key = (array.shape, array.tobytes())
    bounds = (float(array.min()), float(array.max()))
    return _interned_nodes.get(key) or _intern(
        key, "constant", (), array[..., None, None, None], None, array.shape, bounds
    )


def as_node(value: NodeLike) -> Node:
    """Return `value` if it is a node, and otherwise a constant node."""
    return value if isinstance(value, Node) else constant(value)


def _make_leaf(op: str, name: Hashable, plate: Plate | None, shape: Shape, bounds: Bounds) -> Node:
    key = (op, name, plate, shape, bounds)
    return _interned_nodes.get(key) or _intern(key, op, (), name, plate, shape, bounds)


def make_data_leaf(name: Hashable, plate: Plate | None = None, shape: Shape = (), bounds: Bounds = UNBOUNDED) -> Node:
    """Return an input leaf whose value is fixed for a whole fit."""
    return _make_leaf("data", name, plate, shape, bounds)


def make_placeholder(name: Hashable, plate: Plate | None = None, shape: Shape = (), bounds: Bounds = UNBOUNDED) -> Node:
    """Return an input leaf whose value varies between evaluation points, within `bounds`."""
    return _make_leaf("placeholder", name, plate, shape, bounds)


class PlateIndicesKey(NamedTuple):
    """The `attr` of the leaf that holds the row indices of a plate."""

    plate: Plate


def make_plate_indices(plate: Plate) -> Node:
    """Return the leaf 0, 1, 2, ... along `plate`. Operations also take it to obtain the plate's length."""
    return make_data_leaf(PlateIndicesKey(plate), plate, (), (0.0, math.inf))


def make_node(op: str, args: tuple[Node, ...], plate: Plate | None, shape: Shape, attr: Hashable = None) -> Node:
    """Return the node for `op` without simplification, except that an operation on constants is folded."""
    key = (op, attr, *map(id, args))  # a node keeps its arguments alive, so their ids cannot be reused
    existing_node = _interned_nodes.get(key)
    if existing_node is not None:
        return existing_node
    operation = OPERATIONS[op]
    if plate is None and all(arg.op == "constant" for arg in args):
        with np.errstate(all="ignore"):
            value = operation.evaluate(*(arg.attr for arg in args), *(() if attr is None else (attr,)))
        return constant(np.reshape(value, shape))
    bounds = infer_bounds(op, [arg.bounds for arg in args])
    if math.isnan(bounds[0]) and not any(arg.placeholders for arg in args):
        bounds = UNBOUNDED  # data-only expressions are validated by value
    return _intern(key, op, args, attr, plate, shape, bounds)


def infer_bounds(op: str, argument_bounds: list[Bounds]) -> Bounds:
    """Return the bounds of the result of `op`. A possible NaN propagates, unless `where` can mask it."""
    rule = OPERATIONS[op].bounds_rule
    if op != "where" and any(math.isnan(lower) for lower, _ in argument_bounds):
        return UNDEFINED_BOUNDS
    return rule(*argument_bounds) if rule else UNBOUNDED


def infer_plate(*nodes: Node) -> Plate | None:
    """Return the plate that `nodes` have in common, or None if none of them has a plate."""
    plates = {node.plate for node in nodes} - {None}
    assert len(plates) < 2, f"the arguments lie on different plates: {plates}"
    return plates.pop() if plates else None


def infer_shape(*nodes: Node) -> Shape:
    """Return the broadcast element shape of `nodes`."""
    shapes = {node.shape for node in nodes} - {()}
    return np.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes.pop() if shapes else ()


def rebuild_node(node: Node, args: Iterable[Node]) -> Node:
    """Apply the operation of `node` to `args`, with simplification."""
    return OPERATIONS[node.op].build(*args, *(() if node.attr is None else (node.attr,)))


def walk_graph(roots: Iterable[Node], enter: Callable[[Node], Any] | None = None) -> list[Node]:
    """Return the nodes reachable from `roots` in topological order, arguments first.

    The search is iterative and depth-first. A node for which `enter` is false is listed, but its arguments are not
    visited through it.
    """
    check_active_deadline()  # all analyses call this often, so one check bounds their run time
    order: list[Node] = []
    visited: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            order.append(node)
        elif node not in visited:
            visited.add(node)
            stack.append((node, True))
            if node.args and (enter is None or enter(node)):
                stack.extend([(arg, False) for arg in reversed(node.args) if arg not in visited])
    return order


def substitute_all(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Return `roots` with each key of `replacements` replaced by its value, simultaneously."""
    roots = list(roots)
    all_have_placeholders = all(node.placeholders for node in replacements)
    affected_placeholders = _NO_PLACEHOLDERS.union(*(node.placeholders for node in replacements))

    def should_enter(node: Node) -> bool:
        return node not in replacements and not (
            all_have_placeholders and node.placeholders.isdisjoint(affected_placeholders)
        )

    new_nodes = dict(replacements)
    for node in walk_graph(roots, should_enter):
        if node not in new_nodes and any(arg in new_nodes for arg in node.args):
            new_nodes[node] = rebuild_node(node, [new_nodes.get(arg, arg) for arg in node.args])
    return [new_nodes.get(root, root) for root in roots]


def substitute(root: Node, replacements: Mapping[Node, Node]) -> Node:
    """Return `root` with each key of `replacements` replaced by its value, simultaneously."""
    return substitute_all([root], replacements)[0]


def find_data_subexpressions(roots: Iterable[Node]) -> list[Node]:
    """Return the maximal subexpressions of `roots` that depend on data but on no placeholder."""
    return [
        node
        for node in walk_graph(roots, lambda node: node.placeholders)
        if not node.placeholders and node.op != "constant"
    ]
