"""Symbolic solution of an equation or an inequality for one variable, by inverting monotonic operations."""

from __future__ import annotations

import math
from typing import NamedTuple

from posteriori.compiler.graph.analysis import extract_affine_form
from posteriori.compiler.graph.elementwise import (
    absolute,
    add_n,
    equal,
    exp,
    less,
    less_equal,
    log,
    maximum,
    minimum,
    square,
    where,
)
from posteriori.compiler.graph.node import OPERATIONS, Bounds, Node, as_node, constant
from posteriori.compiler.graph.probability import stabilize_expression

# Below this relative distance between a threshold and a bound, float64 keeps fewer than six digits of the distance.
MIN_RELATIVE_BOUND_DISTANCE = 1e-10


class Inversion(NamedTuple):
    """The solution of `node == target` for a variable.

    Equality holds where the variable is `value`, and `node >= target` holds where `direction * (variable - value) >=
    0`.
    """

    value: Node
    direction: Node
    log_jacobian: Node  # log |d value / d target|
    slacks: list[Node]  # all are nonnegative if `target` is in the image of `node`


def _build_sign(x: Node) -> Node:
    """Return -1 where `x` is negative and 1 elsewhere, as a constant if the bounds determine it."""
    return constant(1) if x.bounds[0] >= 0 else constant(-1) if x.bounds[1] < 0 else where(less(x, 0), -1, 1)


def _is_absorbed(target: Node, offset: Node, operand: Node) -> bool:
    """Return True if a threshold on `operand` is so near one of its bounds that adding `offset` absorbs `target`.

    This is floating-point absorption, as in `1 - p < 1e-20`. Such a threshold can be represented only in the
    unconstrained coordinate.
    """
    if not target.scalar_value or not offset.scalar_value:
        return False
    is_at_bound = abs(offset.scalar_value) in map(abs, operand.bounds)
    return is_at_bound and abs(target.scalar_value) < MIN_RELATIVE_BOUND_DISTANCE * abs(offset.scalar_value)


def invert_expression(node: Node, variable: Node, target: Node, strict: bool = False) -> Inversion | None:
    """Solve `node == target` for `variable` by inverting operations from the root down, or return None.

    Each operation must be monotonic in its one argument that depends on `variable`, or else the remaining expression
    must be affine. `strict` selects `node > target` over `node >= target`, which matters only where a factor is zero.
    """
    direction = constant(1)
    derivatives: list[Node] = []
    slacks: list[Node] = []

    def clip_target(image: Bounds) -> Node:
        """Return the target clipped to `image`, and record the constraints under which clipping has no effect."""
        slacks.extend(
            slack
            for slack, bound in ((target - image[0], image[0]), (image[1] - target, image[1]))
            if math.isfinite(bound)
        )
        return minimum(maximum(target, image[0]), image[1])

    def divide_target(factor: Node) -> tuple[Node, Node]:
        """Return the target and direction after division by `factor`. A zero factor gives an infinite threshold."""
        derivatives.append(factor)
        value = target / factor
        if not (factor.bounds[0] > 0 or factor.bounds[1] < 0):
            is_satisfied = (less if strict else less_equal)(direction * target, 0)
            value = where(equal(factor, 0), where(is_satisfied, -math.inf, math.inf) * direction, value)
        return value, direction * _build_sign(factor)

    node = stabilize_expression(node)
    while node is not variable:
        is_active = [variable in arg.placeholders for arg in node.args]
        if sum(is_active) != 1:
            affine_form = (
                extract_affine_form(node, [variable], by_row=True)
                if any(is_active) and not node.shape and not variable.shape
                else None
            )
            if affine_form is None:
                return None
            target = target - affine_form.offset
            target, direction = divide_target(affine_form.coefficients[0])
            break
        active_index = is_active.index(True)
        active_arg, other_arg, op = node.args[active_index], node.args[active_index - 1], node.op
        if op in ("add", "sub", "neg"):
            if op != "neg" and _is_absorbed(target, other_arg, active_arg):
                return None
            if op == "neg" or (op == "sub" and active_index):
                target, direction = (-target if op == "neg" else other_arg - target), -direction
            else:
                target = target - other_arg if op == "add" else target + other_arg
        elif op == "log1p" and _is_absorbed(exp(target), constant(1), active_arg):
            return None
        elif op in ("mul", "multiply_no_nan"):
            target, direction = divide_target(other_arg)
        elif op == "div" and not active_index:
            derivatives.append(1 / other_arg)
            target, direction = target * other_arg, direction * _build_sign(other_arg)
        elif op == "div" and active_arg.bounds[0] >= 0:
            slacks.append(target * _build_sign(other_arg))
            derivatives.append(square(target) / other_arg)
            target, direction = (
                where(less(0, target * other_arg), other_arg / target, math.inf),
                -direction * _build_sign(other_arg),
            )
        elif op == "power" and (node.args[0].bounds[0] > 0 or (not active_index and active_arg.bounds[0] >= 0)):
            node = exp(node.args[1] * log(node.args[0]))
            continue
        elif (
            op == "power"
            and not active_index
            and (other_arg.scalar_value or 0) > 0
            and (other_arg.scalar_value or 0) % 2 == 1
        ):
            target = _build_sign(target) * absolute(target) ** (1 / other_arg)
            derivatives.append(other_arg * target ** (other_arg - 1))
        elif (
            (inverse := node.traits.inverse)
            and inverse.domain[0] <= active_arg.bounds[0]
            and active_arg.bounds[1] <= inverse.domain[1]
        ):
            clipped_target = clip_target(inverse.image)
            target = inverse.build(clipped_target)
            partials = OPERATIONS[op].partials
            assert partials
            derivatives.append(as_node(partials(clipped_target, target)[0] or 0))
        elif op not in ("broadcast_plate", "broadcast_shape") or active_index:
            return None
        node = active_arg
    return Inversion(target, direction, -add_n([log(absolute(derivative)) for derivative in derivatives]), slacks)
