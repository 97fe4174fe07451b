"""The mathematical properties that an operation declares, and that graph analyses read in place of its name.

Every default is the conservative one: an operation that declares nothing is assumed to mix rows, to have kinks at
unknown positions and to grow faster than any polynomial. The defaults affect only performance.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

# A function of graph nodes. The node type depends on this module, so it cannot be named here.
NodeFunction: TypeAlias = Callable[[Any], Any]


class RowAccess(Enum):
    """The rows of its arguments that one row of an operation's result reads."""

    SAME_ROW = auto()
    EARLIER_ROWS = auto()  # a lag or a scan
    ANY_ROW = auto()  # a reduction, a lookup or a permutation along the plate
    ELEMENTS = auto()  # the rows of the result are the elements of an argument


class Smoothness(Enum):
    """How an operation varies with a continuous argument."""

    SMOOTH = auto()  # differentiable throughout its domain
    KINKED = auto()  # not known to be differentiable everywhere
    STEP = auto()  # piecewise constant and integer-valued


class MonotoneInverse(NamedTuple):
    """The inverse of a unary operation that is strictly increasing on `domain`, where it takes values in `image`."""

    build: NodeFunction
    image: tuple[float, float] = (-math.inf, math.inf)
    domain: tuple[float, float] = (-math.inf, math.inf)


class Traits(NamedTuple):
    """The properties of an operation.

    Attributes
    ----------
    row_access
        Which rows of the arguments a result row reads. Elementwise operations always have `SAME_ROW`.
    smoothness
        Whether the operation is differentiable, kinked or a step function.
    locate_break
        For a node of a non-smooth operation, returns an expression that is zero at its kink or jump. Quadrature
        splits its intervals there. Without it, the position is treated as unknown.
    has_flat_regions
        Whether a continuous argument can give the result a point mass.
    has_polynomial_growth
        Whether a polynomial in the arguments bounds the result. If so, log-concavity proves that its moments exist.
    is_additive
        Whether the operation is linear in all its arguments jointly, as a sum is.
    is_bilinear
        Whether the operation is linear in each of two arguments separately, as a product is.
    preserves_integers
        Whether integer arguments give an integer result.
    increasing_convexity
        1 for a convex and -1 for a concave function that increases in every argument; 0 for any other.
    inverse
        The inverse, with which equations and inequalities are solved for the argument.
    domain_minimum
        The argument value below which the operation is undefined, if there is one.
    monotone_length
        For a periodic or step function, the argument distance between its turning points or steps.
    is_periodic
        Whether the operation is periodic, so that a density that uses it may have many modes.
    is_factorization
        Whether the operation is a matrix factorization, whose cost is cubic in the matrix size.
    """

    row_access: RowAccess = RowAccess.ANY_ROW
    smoothness: Smoothness = Smoothness.KINKED
    locate_break: NodeFunction | None = None
    has_flat_regions: bool = True
    has_polynomial_growth: bool = False
    is_additive: bool = False
    is_bilinear: bool = False
    preserves_integers: bool = False
    increasing_convexity: int = 0
    inverse: MonotoneInverse | None = None
    domain_minimum: float | None = None
    monotone_length: float | None = None
    is_periodic: bool = False
    is_factorization: bool = False

    @property
    def crosses_rows(self) -> bool:
        """Whether a result row may depend on other rows of an argument."""
        return self.row_access in (RowAccess.EARLIER_ROWS, RowAccess.ANY_ROW)

    @property
    def is_row_local(self) -> bool:
        """Whether each result row is a function of the same row of the arguments."""
        return self.row_access is RowAccess.SAME_ROW


DEFAULT_TRAITS = Traits()
# A differentiable function of one row that may grow at any rate, such as exp.
SMOOTH = Traits(RowAccess.SAME_ROW, Smoothness.SMOOTH, has_flat_regions=False)
# A differentiable function of one row that is bounded by a polynomial in its arguments.
SMOOTH_POLYNOMIAL = SMOOTH._replace(has_polynomial_growth=True)
# A differentiable, polynomially bounded function that may read any row of its arguments.
SMOOTH_CROSS_ROW = SMOOTH_POLYNOMIAL._replace(row_access=RowAccess.ANY_ROW)
ADDITIVE = SMOOTH_POLYNOMIAL._replace(is_additive=True, preserves_integers=True)
BILINEAR = SMOOTH_POLYNOMIAL._replace(is_bilinear=True, preserves_integers=True)
# An operation that returns one of its arguments, such as a maximum.
SELECTING = Traits(RowAccess.SAME_ROW, has_polynomial_growth=True, preserves_integers=True)
STEP = Traits(RowAccess.SAME_ROW, Smoothness.STEP, has_polynomial_growth=True)
