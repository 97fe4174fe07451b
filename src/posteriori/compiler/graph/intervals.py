"""Interval arithmetic on (lower, upper) pairs of floats, which provides the bounds rules of the operation table."""

from __future__ import annotations

import math
from collections.abc import Callable

from posteriori.compiler.graph.node import SMALLEST_POSITIVE, UNBOUNDED, UNDEFINED_BOUNDS, Bounds


def _preserve_positivity(lower: float, upper: float, is_positive: bool) -> Bounds:
    """Return the bounds, raised above zero if `is_positive`, since underflow may have rounded them to zero."""
    return (max(lower, SMALLEST_POSITIVE), max(upper, SMALLEST_POSITIVE)) if is_positive else (lower, upper)


def add(a: Bounds, b: Bounds) -> Bounds:
    lower, upper = a[0] + b[0], a[1] + b[1]
    return (-math.inf if math.isnan(lower) else lower, math.inf if math.isnan(upper) else upper)


def neg(a: Bounds) -> Bounds:
    return (-a[1], -a[0])


def sub(a: Bounds, b: Bounds) -> Bounds:
    return add(a, neg(b))


def mul(a: Bounds, b: Bounds) -> Bounds:
    """Return the bounds of a product, taking 0 * inf as 0."""
    products = [x * y if x and y else 0.0 for x in a for y in b]
    return _preserve_positivity(min(products), max(products), (a[0] > 0 and b[0] > 0) or (a[1] < 0 and b[1] < 0))


def div(a: Bounds, b: Bounds) -> Bounds:
    if b[1] < 0:
        return neg(div(a, neg(b)))
    if b[0] < 0 or b[1] == 0:
        return UNBOUNDED
    return mul(a, (max(1 / b[1], SMALLEST_POSITIVE), 1 / b[0] if b[0] else math.inf))


def absolute(a: Bounds) -> Bounds:
    return (max(a[0], -a[1], 0.0), max(-a[0], a[1]))


def square(a: Bounds) -> Bounds:
    return mul(absolute(a), absolute(a))


def make_increasing_rule(
    function: Callable[[float], float], domain: Bounds = UNBOUNDED, image: Bounds = UNBOUNDED
) -> Callable[[Bounds], Bounds]:
    """Return the bounds rule of an increasing `function` from `domain` onto `image`, which is NaN elsewhere."""

    def evaluate_endpoint(x: float) -> float:
        if x in domain:
            return image[domain.index(x)]
        try:
            return min(max(float(function(x)), image[0]), image[1])
        except OverflowError:
            return math.inf

    return lambda a: (
        (evaluate_endpoint(a[0]), evaluate_endpoint(a[1]))
        if domain[0] <= a[0] and a[1] <= domain[1]
        else UNDEFINED_BOUNDS
    )


exp = make_increasing_rule(math.exp, UNBOUNDED, (SMALLEST_POSITIVE, math.inf))
log = make_increasing_rule(math.log, (0.0, math.inf))


def power(a: Bounds, b: Bounds) -> Bounds:
    """Return the bounds of a ** b. A base that may be negative requires a constant integer exponent."""
    if a[0] >= 0:
        lower, upper = exp(mul(b, log(a)))
        return (lower if a[0] > 0 else 0.0, upper)
    if b[0] == b[1] and b[0] % 1 == 0:
        magnitude = power(absolute(a), b)
        return magnitude if b[0] % 2 == 0 else (-magnitude[1], magnitude[1])
    return UNDEFINED_BOUNDS


def union(*intervals: Bounds) -> Bounds:
    """Return the smallest interval that contains all the `intervals`."""
    if any(math.isnan(lower) for lower, _ in intervals):
        return UNDEFINED_BOUNDS
    return (min(lower for lower, _ in intervals), max(upper for _, upper in intervals))


def sum_any_count(a: Bounds, *_: Bounds) -> Bounds:
    """Return the bounds of a sum of any number of terms, each within `a`."""
    return (0.0 if a[0] >= 0 else -math.inf, 0.0 if a[1] <= 0 else math.inf)


def inherit_first(a: Bounds, *_: Bounds) -> Bounds:
    """Return the bounds of the first argument, for an operation that only selects or rearranges its values."""
    return a
