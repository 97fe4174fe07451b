"""Array types for use in annotations."""

from __future__ import annotations

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# The shape of a query's result depends on the model source, so it is known only at run time. These aliases are `Any`,
# like the result of `numpy.mean`, because a union would force every caller to narrow the type before using the value.
FloatOrArray: TypeAlias = Any  # a float for a scalar expression, and otherwise an array of the expression's shape
OutcomeOrArray: TypeAlias = Any  # like FloatOrArray, but with labels if the outcomes are named
