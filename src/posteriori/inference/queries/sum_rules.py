"""The distribution of a sum of independent terms: a closed form if one exists, and otherwise a convolution."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple

from posteriori.compiler.graph.array_ops import broadcast, gather, reduce_sum, take
from posteriori.compiler.graph.elementwise import absolute, add_n, exp, sqrt, square
from posteriori.compiler.graph.node import Node, constant, make_placeholder
from posteriori.distributions import (
    Bernoulli,
    Binomial,
    Cauchy,
    Distribution,
    Exponential,
    Gamma,
    Geometric,
    Mixture,
    NegativeBinomial,
    Normal,
    Poisson,
    Uniform,
)
from posteriori.distributions.convolution import Convolution
from posteriori.distributions.derived import Indicator
from posteriori.distributions.family import ONE, ZERO
from posteriori.distributions.location_scale import LocationScaleFamily

# The maximum number of convolutions of densities for one sum. Each takes about a tenth of a second.
MAX_DENSITY_CONVOLUTIONS = 24
# The maximum number of discrete terms with distinct parameters in one convolution. Each has its own formulas.
MAX_DISTINCT_DISCRETE_TERMS = 256
# The largest denominator with which the constant weights of discrete terms are recognized as fractions.
MAX_WEIGHT_DENOMINATOR = 1000
# The relative tolerance within which a weight equals a fraction, which allows for rounding error.
WEIGHT_FRACTION_RTOL = 1e-15

_KEY_ARGUMENT = make_placeholder("summand")  # the argument at which the densities of two terms are compared


class Summand(NamedTuple):
    """The variable `offset + scale * X`, where X has `distribution`."""

    distribution: Distribution
    scale: Node = ONE
    offset: Node = ZERO


class Closure(NamedTuple):
    """A summand as a member of a family that is closed under addition.

    Independent members with equal `family` and `shared` parameters add up to `build(total, *shared)`, where `total` is
    the sum of their `amount`, plus the sum of their `offset`.
    """

    family: type[Distribution]
    shared: tuple[Node, ...]
    amount: Node
    offset: Node = ZERO

    @property
    def key(self) -> tuple[object, ...]:
        return self.family, self.shared

    def build(self, total: Node) -> Summand:
        return _CLOSED_SUMS[self.family](total, *self.shared)


_CLOSED_SUMS: dict[type[Distribution], Callable[..., Summand]] = {
    Normal: lambda variance: Summand(Normal(0, 1), sqrt(variance)),
    Cauchy: lambda scale: Summand(Cauchy(0, 1), scale),
    Gamma: lambda shape, scale: Summand(Gamma(shape, 1), scale),
    Poisson: lambda rate, scale: Summand(Poisson(rate), scale),
    Binomial: lambda n, p, scale: Summand(Binomial(n, p), scale),
    NegativeBinomial: lambda size, odds, scale: Summand(NegativeBinomial(size * odds, size), scale),
}


def find_closure(summand: Summand) -> Closure | None:
    """Return `summand` as a member of a closed family, or None if it belongs to none."""
    distribution, scale, offset = summand
    match distribution:
        case Normal():
            return Closure(Normal, (), square(scale * distribution.sd), offset + _scale(scale, distribution.mean))
        case Cauchy():
            return Closure(Cauchy, (), absolute(scale) * distribution.scale, offset + _scale(scale, distribution.loc))
        case Gamma():
            return Closure(Gamma, (scale / distribution.rate,), distribution.shape, offset)
        case Exponential():
            return Closure(Gamma, (scale / distribution.rate,), ONE, offset)
        case Poisson():
            return Closure(Poisson, (scale,), distribution.rate, offset)
        case Binomial():
            return Closure(Binomial, (distribution.p, scale), distribution.n, offset)
        case Bernoulli():
            return Closure(Binomial, (distribution.p, scale), ONE, offset)
        case Indicator() if any(node.placeholders for node in distribution.parameter_nodes):
            return Closure(Binomial, (exp(distribution.log_true), scale), ONE, offset)
        case Geometric():
            return Closure(NegativeBinomial, ((1 - distribution.p) / distribution.p, scale), ONE, offset + scale)
        case NegativeBinomial():
            odds = distribution.mean / distribution.dispersion
            return Closure(NegativeBinomial, (odds, scale), distribution.dispersion, offset)
    return None


def _scale(factor: Node, x: Node) -> Node:
    return ZERO if x.scalar_value == 0 else factor * x


def add_closed_summands(closures: Sequence[Closure]) -> Summand:
    """Return the sum of independent members of one closed family."""
    total = closures[0].build(add_n([closure.amount for closure in closures]))
    return total._replace(offset=add_n([closure.offset for closure in closures]))


def sum_over_layout(x: Node, layout: Node) -> Node:
    """Return the sum of `x` over the rows or the elements of `layout`, along which `x` may be constant."""
    if x.scalar_value == 0 or not (layout.plate or x.shape):
        return _scale(constant(layout.size), x)
    return reduce_sum(broadcast(x, layout.plate, layout.shape))


def select_element(x: Node, index: Node) -> Node:
    """Return the row or the element `index` of `x`, or `x` itself if it is a scalar."""
    return gather(x, index) if x.plate else take(x, index if x.size > 1 else 0) if x.shape else x


def add_elements(summand: Summand, layout: Node, length: int | None, is_identical: bool) -> Summand | None:
    """Return the sum of the independent rows or elements of `layout`, of which `summand` is the distribution.

    Without a known `length`, only a closed form is possible. `is_identical` means that a vector parameter is shared by
    all the elements, as the probabilities of a Categorical are.
    """
    closure = find_closure(summand)
    if closure and not any(node.plate or node.shape for node in closure.shared):
        total = closure.build(sum_over_layout(closure.amount, layout))
        return total._replace(offset=sum_over_layout(closure.offset, layout))
    if length is None or length < 2:
        return None
    distribution, scale, offset = summand
    varying_nodes = [scale] if is_identical else [scale, *distribution.parameter_nodes]
    if not any(node.plate or node.shape for node in varying_nodes):
        elements, counts = [Summand(distribution, scale)], [length]
    elif length <= MAX_DISTINCT_DISCRETE_TERMS:
        selectors = [partial(select_element, index=constant(index)) for index in range(length)]
        elements = [
            Summand(distribution if is_identical else distribution.map_parameters(select), select(scale))
            for select in selectors
        ]
        counts = [1] * length
    else:
        return None
    convolved = convolve_summands(elements, counts)
    return convolved and convolved._replace(offset=convolved.offset + sum_over_layout(offset, layout))


def can_convolve(distribution: Distribution) -> bool:
    """Return True if the parameters depend only on the data, and the density has no separate components.

    A geometric tail needs constant parameters, because its table can be too long and only constant parameters make
    that detectable early enough to use another method.
    """
    is_constant = all(node.op == "constant" for node in distribution.parameter_nodes)
    return (
        not isinstance(distribution, Mixture)
        and (is_constant or not isinstance(distribution, Geometric | NegativeBinomial))
        and not any(node.placeholders for node in distribution.parameter_nodes)
        and all(map(can_convolve, distribution.inner_distributions))
    )


def _remove_location(summand: Summand) -> Summand:
    """Move a location parameter into the offset, so that a large one causes no precision loss in the density."""
    distribution, scale, offset = summand
    if isinstance(distribution, Uniform):
        width = distribution.upper - distribution.lower
        return Summand(Uniform(0, width), scale, offset + _scale(scale, distribution.lower))
    if isinstance(distribution, LocationScaleFamily):
        location = distribution.get_affine_parameters()[0]
        name = "mean" if isinstance(distribution, Normal) else "loc"
        centered = type(distribution)(*{**distribution.parameters, name: ZERO}.values())
        return Summand(centered, scale, offset + _scale(scale, location))
    return summand


def _factor_integer_weights(scales: Sequence[Node]) -> tuple[Node, list[Node]] | None:
    """Return a unit and the integer multiples of it that equal `scales`, or None if there is no such unit."""
    if len(set(scales)) == 1:
        return scales[0], [ONE] * len(scales)
    values = [scale.scalar_value or math.nan for scale in scales]
    if not all(map(math.isfinite, values)):
        return None
    fractions = [Fraction(value).limit_denominator(MAX_WEIGHT_DENOMINATOR) for value in values]
    if not all(math.isclose(a, b, rel_tol=WEIGHT_FRACTION_RTOL) for a, b in zip(fractions, values)):
        return None
    unit = Fraction(math.gcd(*(x.numerator for x in fractions)), math.lcm(*(x.denominator for x in fractions)))
    return constant(float(unit)), [constant(float(fraction / unit)) for fraction in fractions]


def convolve_summands(summands: Sequence[Summand], counts: Sequence[int]) -> Summand | None:
    """Return the sum of `counts[i]` independent copies of each summand, or None if it cannot be tabulated.

    The summands are scalars, and are all discrete or all continuous with nonzero scales.
    """
    if not all(can_convolve(summand.distribution) for summand in summands):
        return None
    operands, weights, offsets = zip(*map(_remove_location, summands))
    if operands[0].is_discrete or len(set(weights)) == 1:
        factors = _factor_integer_weights(weights)
    else:
        factors = ONE, list(weights)
    if factors is None or any(weight.placeholders for weight in factors[1]):
        return None
    # A term that is itself a convolution contributes its own terms, so that equal ones are combined by repeated
    # squaring.
    terms: dict[Hashable, tuple[Distribution, Node, int]] = {}
    for operand, weight, count in zip(operands, factors[1], counts):
        inner = operand if isinstance(operand, Convolution) else Convolution([operand], [ONE], [1])
        for term, term_weight, term_count in zip(inner.operands, inner.weights, inner.counts):
            key = (term.log_density(_KEY_ARGUMENT), *term.support(), weight * term_weight)
            terms[key] = (term, weight * term_weight, count * term_count + (terms[key][2] if key in terms else 0))
    convolution = Convolution(*zip(*terms.values()))
    convolution_count = sum(count.bit_length() + count.bit_count() - 1 for count in convolution.counts) - 1
    if (not convolution.is_discrete and convolution_count > MAX_DENSITY_CONVOLUTIONS) or not convolution.can_tabulate():
        return None
    return Summand(convolution, factors[0], add_n([count * offset for count, offset in zip(counts, offsets)]))
