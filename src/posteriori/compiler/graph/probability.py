"""Numerically stable `log(p)`, `log(1 - p)` and `1 - p` of an expression `p` that is a probability.

The rewrite has two stages. The first removes cancellation: it replaces a difference by an identical sum of products of
factors that each have an exact complement, such as `logistic(t)` and `logistic(-t)`. The second removes underflow and
overflow: it pushes the logarithm through that sum down to the factors.
"""

from __future__ import annotations

import math
import sys
from functools import reduce

from posteriori.compiler.graph.array_ops import broadcast, expand_dims, gather, logsumexp, one_hot, sum_elements
from posteriori.compiler.graph.elementwise import (
    add_n,
    exp,
    expm1,
    log,
    log1p,
    log_exponential_cdf,
    log_near_one,
    logaddexp,
    logistic,
    match_logistic,
    maximum,
    minimum,
    multiply_no_nan,
    where,
)
from posteriori.compiler.graph.node import Node, constant, rebuild_node, substitute, walk_graph
from posteriori.compiler.graph.special import log_ndtr

# A polynomial maps each monomial, a tuple of factors, to its nonzero coefficient.
Polynomial = dict[tuple[Node, ...], float]

# The maximum number of operations between a probability and its link functions. It bounds the recursion depth.
MAX_REWRITTEN_OPERATIONS = 150
# The maximum number of monomials into which a product is expanded. It bounds the graph size.
MAX_MONOMIALS = 64
# Coefficients that cancel to within this relative tolerance, as in 1 - 0.7 - 0.3, differ only by rounding error.
COEFFICIENT_RTOL = 2 * sys.float_info.epsilon

# The operations that saturate, underflow or overflow at moderate arguments.
_LINK_OPERATIONS = ("logistic", "exp", "expm1", "tanh")
# The operations that only select or rearrange the values of their first argument.
_REARRANGEMENT_OPERATIONS = ("take", "gather", "to_rows", "to_vector", "reshape", "broadcast_shape", "broadcast_plate")
# The logarithms of probabilities that keep relative accuracy where the probability is near 1.
_ACCURATE_LOG_OPERATIONS = ("softplus", "log1p", "log_exponential_cdf", "log_ndtr", "log_near_one")
_ONE = constant(1)


def log_probability(p: Node) -> Node:
    """Return log(p), with relative accuracy in `p` where it is near 0."""
    return _stabilize_new_logarithms(log(p), p)


def log_complement(p: Node) -> Node:
    """Return log(1 - p), with relative accuracy in `1 - p` where `p` is near 1."""
    return _stabilize_new_logarithms(log1p(-p), p)


def stabilize_expression(root: Node) -> Node:
    """Return `root` with each `1 - p`, `log(1 - p)` and ratio of exponentials in its stable form, if it has one."""
    rewriter = _Rewriter()
    replacements = {
        node: broadcast(stable, node.plate, node.shape)
        for node in walk_graph([root], lambda node: node.placeholders)
        if node.placeholders and node.args and (stable := rewriter.find_stable_form(node))
    }
    return substitute(root, replacements) if replacements else root


def _list_outer_nodes(p: Node) -> list[Node]:
    """Return the subexpressions of `p` that are not inside a link function or a function of data alone."""
    return walk_graph([p], lambda node: node.placeholders and node.op not in _LINK_OPERATIONS)


def _is_rewritable(p: Node) -> bool:
    return bool(p.placeholders) and len(_list_outer_nodes(p)) <= MAX_REWRITTEN_OPERATIONS


def _is_in_unit_interval(x: Node) -> bool:
    return x.bounds[0] >= 0 and x.bounds[1] <= 1


def _is_normalized(vector: Node) -> bool:
    """Return True if `vector` is a softmax, or a vector divided by its sum."""
    if len(vector.shape) != 1 or vector.op not in ("div", "exp"):
        return False
    if vector.op == "div":
        return vector.args[0].shape == vector.shape and vector.args[1] is sum_elements(vector.args[0])
    exponent = vector.args[0].args[0] if vector.args[0].op == "minimum" else vector.args[0]
    logits = exponent.args[0] if exponent.op == "sub" else exponent
    return logits.shape == vector.shape and exponent is logits - expand_dims(logsumexp(logits))


def _stabilize_new_logarithms(expression: Node, p: Node) -> Node:
    """Return `expression`, a logarithm of `p` or of `1 - p`, with each of its terms in a stable form."""
    if not p.args or not _is_rewritable(p):
        return expression
    rewriter, existing_nodes = _Rewriter(), set(walk_graph([p], lambda node: node.placeholders))
    replacements = {}
    for node in walk_graph([expression], lambda node: node.placeholders and node not in existing_nodes):
        if node.op not in ("log", "log1p") or node in existing_nodes or not node.placeholders:
            continue
        stable = rewriter.build_log(node.args[0]) if node.op == "log" else rewriter.build_log_complement(-node.args[0])
        if stable is not node:
            # The data coefficient of a term that all rows share is a sufficient statistic, whose form is in saved
            # files.
            # The exact scaling 0.5 * (2 * stable) keeps the stable form a single term when sums are expanded, which
            # leaves that coefficient unchanged.
            replacements[node] = broadcast(stable if p.plate else 0.5 * (2 * stable), node.plate, node.shape)
    return substitute(expression, replacements) if replacements else expression


def _add_polynomials(first: Polynomial, second: Polynomial, scale: float = 1.0) -> Polynomial:
    """Return `first + scale * second`."""
    result = dict(first)
    for monomial, coefficient in second.items():
        result[monomial] = result.get(monomial, 0.0) + scale * coefficient
        if abs(result[monomial]) <= COEFFICIENT_RTOL * abs(scale * coefficient):
            del result[monomial]
    return result


def _split_polynomial(polynomial: Polynomial, factor: Node) -> tuple[Polynomial, Polynomial]:
    """Return the values at `factor = 0` and at `factor = 1` of a polynomial that is linear in `factor`."""
    at_zero = {monomial: coefficient for monomial, coefficient in polynomial.items() if factor not in monomial}
    slope = {
        tuple(other for other in monomial if other is not factor): coefficient
        for monomial, coefficient in polynomial.items()
        if factor in monomial
    }
    return at_zero, _add_polynomials(at_zero, slope)


def _build_polynomial(polynomial: Polynomial) -> Node:
    """Return the polynomial as a node, with its positive terms first so that `1 - x` keeps that form."""
    terms = sorted(polynomial.items(), key=lambda term: term[1] < 0)
    return add_n([coefficient * math.prod(monomial, start=_ONE) for monomial, coefficient in terms])


class _Rewriter:
    """The two stages of the rewrite, memoized so that a shared subexpression is visited once."""

    def __init__(self) -> None:
        self._complements: dict[Node, Node | None] = {}
        self._logarithms: dict[Node, Node] = {}
        self._polynomials: dict[Node, Polynomial] = {}
        self._factor_indices: dict[Node, int] = {}  # the order of the factors within a monomial
        self._positive_sums: set[Node] = set()  # convex combinations of positive terms, which cannot underflow

    @staticmethod
    def has_link(x: Node) -> bool:
        """Return True if `x` depends on a latent variable through a link function or a power."""
        return any(node.placeholders and node.op in (*_LINK_OPERATIONS, "power") for node in _list_outer_nodes(x))

    def find_stable_form(self, x: Node) -> Node | None:
        """Return the stable form of `1 - p`, `log(1 - p)` or a ratio with a link in its denominator; otherwise None."""
        first, last = x.args[0], x.args[-1]
        is_complement = x.op == "sub" and first.scalar_value == 1
        is_log_complement = x.op == "log1p" and first.op == "neg"
        is_ratio = x.op == "div" and last.op in ("add", "sum_elements")
        if not ((is_complement or is_log_complement or is_ratio) and _is_rewritable(x) and self.has_link(last)):
            return None
        if is_ratio and not first.bounds[0] > 0 <= last.bounds[0]:
            is_normalized_power = first.op == "power" and first in last.args
            return 1 / (1 + last.args[1 - last.args.index(first)] / first) if is_normalized_power else None
        if is_ratio:
            return match_logistic(first, last) or exp(self.build_log(first) - self.build_log(last))
        return self.find_complement(last) if is_complement else self.build_log_complement(first.args[0])

    # Stage 1: removal of cancellation

    def build_complement(self, p: Node) -> Node:
        return self.find_complement(p) or 1 - p

    def find_complement(self, p: Node) -> Node | None:
        if p not in self._complements:
            complement = self._derive_complement(p) if p.placeholders and p.args else None
            self._complements[p] = complement and broadcast(complement, p.plate, p.shape)
        return self._complements[p]

    def _derive_complement(self, p: Node) -> Node | None:
        op, first, last = p.op, p.args[0], p.args[-1]
        if op == "logistic":
            return logistic(-first)
        element = first if op == "exp" else p  # `take` rewrites exp(x)[i] as exp(x[i])
        if element.op == "take":
            vector, index = exp(element.args[0]) if op == "exp" else element.args[0], element.args[1]
            if _is_normalized(vector):
                return sum_elements(multiply_no_nan(1 - one_hot(index, vector.size), vector))
        if op == "exp":
            return exp(log_ndtr(-first.args[0])) if first.op == "log_ndtr" else -expm1(first)
        if op == "sub" and first.scalar_value == 1:
            return last
        if op == "square":
            return self.build_complement(first) * (1 + first)
        if op == "sqrt":
            return self.build_complement(first) / (1 + p)
        if op == "power":
            log_base = self._find_log_base(p)
            return log_base and -expm1(multiply_no_nan(last, log_base))
        if op == "where":
            return where(first, self.build_complement(p.args[1]), self.build_complement(last))
        if op in ("minimum", "maximum"):
            return (maximum if op == "minimum" else minimum)(*map(self.build_complement, p.args))
        if op == "stack":
            return rebuild_node(p, map(self.build_complement, p.args))
        if op in _REARRANGEMENT_OPERATIONS:
            complement = self.find_complement(first)
            return complement and rebuild_node(p, [complement, *p.args[1:]])
        if op == "mul" and _is_in_unit_interval(first) and _is_in_unit_interval(last):
            return self.build_complement(first) + first * self.build_complement(last)
        if op == "div" and last.placeholders:
            if link := match_logistic(first, last):
                return self.find_complement(link)
            difference = _add_polynomials(self._expand(last), self._expand(first), -1)
            has_cancelled = len(difference) < len(self._expand(last))
            numerator = _build_polynomial(difference) if has_cancelled else self._factorize(difference)
            if numerator is not None and (has_cancelled or self.has_link(p)):
                return numerator / last
        polynomial = self._expand(p)
        if (p,) in polynomial or not any(self._is_probability_factor(x) for monomial in polynomial for x in monomial):
            return None
        return self._factorize(_add_polynomials({(): 1.0}, polynomial, -1))

    def _find_log_base(self, power: Node) -> Node | None:
        """Return the logarithm of the base of `power`, or None if a negative base could give a valid probability."""
        base, exponent = power.args
        may_be_even = exponent.scalar_value is None or exponent.scalar_value % 2 == 0
        complement = self.find_complement(base)
        is_exponential_cdf = complement is not None and complement.op == "exp" and exponent.scalar_value is None
        return self.build_log(base) if base.bounds[0] >= 0 or not may_be_even or is_exponential_cdf else None

    def _is_probability_factor(self, x: Node) -> bool:
        return bool(x.placeholders) and (_is_in_unit_interval(x) or x.op in ("exp", "power"))

    def _expand(self, x: Node) -> Polynomial:
        """Return `x` as a polynomial whose factors are its maximal subexpressions that are not sums or products."""
        if x not in self._polynomials:
            polynomial = self._expand_operation(x)
            if polynomial is None:
                self._factor_indices[x] = len(self._factor_indices)
                polynomial = {(x,): 1.0}
            self._polynomials[x] = polynomial
        return self._polynomials[x]

    def _expand_operation(self, x: Node) -> Polynomial | None:
        if x.scalar_value is not None and math.isfinite(x.scalar_value):
            return {(): x.scalar_value} if x.scalar_value else {}
        if not x.args or len(self._polynomials) > MAX_REWRITTEN_OPERATIONS:
            return None
        op, first, last = x.op, x.args[0], x.args[-1]
        if op in ("add", "sub"):
            return _add_polynomials(self._expand(first), self._expand(last), 1 if op == "add" else -1)
        if op == "neg":
            return _add_polynomials({}, self._expand(first), -1)
        if op in ("broadcast_plate", "broadcast_shape"):
            return self._expand(first)
        if op == "gather" and first.op in ("add", "sub", "neg", "mul", "div"):
            return self._expand(rebuild_node(first, [gather(arg, last) for arg in first.args]))
        if op == "mul":
            return self._multiply(self._expand(first), self._expand(last))
        if op == "div" and x.placeholders and (link := match_logistic(first, last)):
            return self._expand(link)
        if op == "div" and first.scalar_value != 1 and not last.placeholders:
            return self._multiply(self._expand(first), self._expand(1 / last))
        if not x.placeholders:
            return None
        if op == "tanh":
            return _add_polynomials({(): -1.0}, self._expand(logistic(2 * first)), 2)
        if op == "expm1":
            return _add_polynomials({(): -1.0}, self._expand(exp(first)))
        if op == "logistic" and first.op == "neg":
            return _add_polynomials({(): 1.0}, self._expand(logistic(-first)), -1)
        return None

    def _multiply(self, first: Polynomial, second: Polynomial) -> Polynomial | None:
        """Return the product, or None if it is too large or its expansion could introduce cancellation."""
        has_probability = any(self._is_probability_factor(x) for monomial in (*first, *second) for x in monomial)
        is_scaling = set(first) <= {()} or set(second) <= {()}
        if len(first) * len(second) > MAX_MONOMIALS or not (has_probability or is_scaling):
            return None
        product: Polynomial = {}
        for monomial, coefficient in first.items():
            terms = {
                tuple(sorted(monomial + other, key=self._factor_indices.__getitem__)): value
                for other, value in second.items()
            }
            product = _add_polynomials(product, terms, coefficient)
        return product

    def _factorize(self, polynomial: Polynomial) -> Node | None:
        """Return the polynomial in the Bernstein basis of its probability factors, or None if that has cancellation.

        A polynomial f that is linear in a factor q equals `q * f(1) + (1 - q) * f(0)`. If f is a probability for every
        q in [0, 1], both terms are nonnegative.
        """
        factors = [
            x for x in dict.fromkeys(x for monomial in polynomial for x in monomial) if self._is_probability_factor(x)
        ]
        if not factors:
            value = _build_polynomial(polynomial)
            return None if value.bounds[1] < 0 else value
        if 2 ** len(factors) > MAX_MONOMIALS or any(monomial.count(x) > 1 for monomial in polynomial for x in factors):
            return None
        splits = {factor: _split_polynomial(polynomial, factor) for factor in factors}
        factor = min(factors, key=lambda x: (all(splits[x]), not _is_in_unit_interval(x), not self.has_link(x)))
        if all(splits[factor]) and not _is_in_unit_interval(factor):
            return _build_polynomial(polynomial)  # the terms would cancel where the factor exceeds 1
        at_zero, at_one = (self._factorize(part) for part in splits[factor])
        if at_zero is None or at_one is None:
            return None
        terms = [(self.build_complement(factor), at_zero), (factor, at_one)]
        result = add_n([weight * value for weight, value in terms if value.scalar_value != 0])
        if all(value.bounds[0] > 0 and not self.has_link(value) for value in (at_zero, at_one)):
            self._positive_sums.add(result)
        return result

    def _remove_cancellation(self, x: Node) -> Node:
        """Return an equivalent of the sum or difference `x` that has no cancellation, or `x` if none is known."""
        first, last = x.args
        if x.op == "add" and first.bounds[0] >= 0 and last.bounds[0] >= 0:
            return x
        if x.op == "sub":
            first, last = (arg.op == "div" and match_logistic(*arg.args) or arg for arg in x.args)
            if first.op == last.op and first.op in ("exp", "logistic"):
                difference = first * -expm1(last.args[0] - first.args[0])
                return difference if first.op == "exp" else difference * logistic(-last.args[0])
        return (self._factorize(self._expand(x)) if self.has_link(x) else None) or x

    # Stage 2: removal of underflow and overflow

    def build_log_complement(self, p: Node) -> Node:
        complement = self.find_complement(p)
        if complement is None:
            return log1p(-p)
        logarithm = self.build_log(complement)
        terms = walk_graph([logarithm], lambda node: node.placeholders and node.op not in _ACCURATE_LOG_OPERATIONS)
        is_exact_complement = complement.op == "placeholder" or complement in p.args
        if is_exact_complement or not any(node.placeholders and node.op in ("log", "logaddexp") for node in terms):
            return logarithm
        return broadcast(log_near_one(logarithm, p), p.plate, p.shape)

    def build_log(self, x: Node) -> Node:
        if x not in self._logarithms:
            self._logarithms[x] = log(x)  # ends the recursion if a rewrite of `x` leads back to `x`
            if x.placeholders and x.args and (logarithm := self._derive_log(x)):
                self._logarithms[x] = broadcast(logarithm, x.plate, x.shape)
        return self._logarithms[x]

    def _derive_log(self, x: Node) -> Node | None:
        op, first, last = x.op, x.args[0], x.args[-1]
        if op == "sub" and first.scalar_value == 1:
            return self.build_log_complement(last)
        if not self.has_link(x) or x in self._positive_sums:
            return None
        if op == "neg" and first.op == "expm1":
            return log_exponential_cdf(self.build_log(_negate_product(first.args[0])))
        if op == "div" and (link := match_logistic(first, last)):
            return self.build_log(link)
        if op in ("mul", "div") and (first.bounds[0] > 0 or last.bounds[0] > 0):
            return self.build_log(first) + (1 if op == "mul" else -1) * self.build_log(last)
        if op == "power":
            log_base = self._find_log_base(x)
            return log_base and multiply_no_nan(last, log_base)
        if op == "sqrt" or (op == "square" and first.bounds[0] >= 0):
            return (0.5 if op == "sqrt" else 2) * self.build_log(first)
        if op == "where":
            return where(first, self.build_log(x.args[1]), self.build_log(last))
        if op == "stack" or (op in ("minimum", "maximum") and first.bounds[0] >= 0 and last.bounds[0] >= 0):
            return rebuild_node(x, map(self.build_log, x.args))
        if op in _REARRANGEMENT_OPERATIONS:
            return rebuild_node(x, [self.build_log(first), *x.args[1:]])
        if op == "sum_elements" and first.bounds[0] > 0:
            if first.op == "stack" and len(first.shape) == 1:
                return reduce(logaddexp, map(self.build_log, first.args))
            return logsumexp(self.build_log(first))
        if op == "tanh":  # tanh(t) = (1 - exp(-2 t)) * logistic(2 t)
            return self.build_log(-expm1(-2 * first) * logistic(2 * first))
        if op not in ("add", "sub"):
            return None
        if op == "add" and first.bounds[0] >= 0 and last.bounds[0] >= 0:
            may_underflow_or_overflow = (self.has_link(first) and self.has_link(last)) or x.bounds[1] == math.inf
            is_softplus = log(x).op == "softplus"
            return logaddexp(*map(self.build_log, x.args)) if may_underflow_or_overflow and not is_softplus else None
        return self.build_log(self._remove_cancellation(x))


def _negate_product(x: Node) -> Node:
    """Return `-x`, with the sign absorbed by a factor that is negated or not positive, if there is one."""
    if x.op in ("mul", "div", "multiply_no_nan"):
        for index, factor in enumerate(x.args):
            negated = _negate_product(factor)
            if negated.op != "neg" or factor.bounds[1] <= 0:
                return rebuild_node(x, [negated if i == index else arg for i, arg in enumerate(x.args)])
    return -x
