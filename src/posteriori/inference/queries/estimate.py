"""Numbers that carry their own error bound, and the name of the method that computed them."""

from __future__ import annotations

from typing import Any, NamedTuple, Self

import numpy as np

from posteriori.inference.engines.registry import EXACT, QUADRATURE
from posteriori.utils.arrays import Array

# The method of a result that is averaged over direct draws from the conditional distributions of eliminated variables.
DIRECT_SAMPLING = "sampling"
_DETERMINISTIC_METHODS = (EXACT.name, QUADRATURE.name)


def is_sampling_method(method: str) -> bool:
    """Return True if the results of `method` depend on the random seed."""
    return method not in _DETERMINISTIC_METHODS


def combine_methods(*methods: str) -> str:
    """Return the least exact of `methods`, which is the method of a result that combines their results."""
    return next(filter(is_sampling_method, methods), QUADRATURE.name if QUADRATURE.name in methods else EXACT.name)


class Estimate(NamedTuple):
    """Values, the absolute 95% error bound of each, and the least exact method among them."""

    value: Array
    error: Array
    method: str = EXACT.name

    @classmethod
    def from_exact(cls, value: Array) -> Self:
        return cls(value, np.zeros(value.shape))

    @classmethod
    def stack(cls, estimates: list[Estimate]) -> Self:
        values, errors, methods = zip(*estimates)
        return cls(np.stack(values), np.stack(errors), combine_methods(*methods))

    def merge(self, mask: Array, other: Estimate) -> Estimate:
        """Return `other` where `mask` is true, and this estimate elsewhere."""
        if not mask.any():
            return self
        return Estimate(
            np.where(mask, other.value, self.value),
            np.where(mask, other.error, self.error),
            combine_methods(self.method, other.method),
        )

    def compute_log(self) -> Estimate:
        """Return the logarithm. Its error is infinite where the error interval of the value includes zero."""
        relative_error = np.where(self.error > 0, np.minimum(self.error / self.value, 1), 0.0)
        return Estimate(np.log(self.value), -np.log1p(-relative_error), self.method)


class ValueWithError(float):
    """A float that carries its numerical error. Arithmetic on it gives a plain float.

    Attributes
    ----------
    error : float
        An absolute 95% bound on the numerical error.
    method : str or None
        The method that computed the value, such as "exact", "quadrature" or "nuts", if it is recorded.
    """

    error: float
    method: str | None

    def __new__(cls, value: Any, error: Any = 0.0, method: str | None = None) -> Self:
        number = super().__new__(cls, value)
        number.error, number.method = float(error), method
        return number


class ArrayWithError(np.ndarray):
    """An array that carries its numerical errors. Indexing keeps them, and arithmetic gives a plain array.

    Attributes
    ----------
    error : ndarray
        An absolute 95% bound on the numerical error of each element.
    method : str or None
        The least exact method that computed an element, if it is recorded.
    """

    error: Array
    method: str | None
    __array_priority__ = -1.0  # so that functions such as `concatenate` return a plain array

    def __new__(cls, values: Any, errors: Any, method: str | None = None) -> Self:
        array = np.array(values, dtype=float).view(cls)
        array.error, array.method = np.zeros(array.shape) + errors, method
        return array

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        for output in options.get("out", ()):
            if isinstance(output, ArrayWithError):  # it is about to be overwritten, so its errors no longer hold
                vars(output).clear()
        if "out" in options:
            options["out"] = tuple(map(_strip_errors, options["out"]))
        if "where" in options:
            options["where"] = _strip_errors(options["where"])
        return getattr(ufunc, method)(*map(_strip_errors, inputs), **options)

    def __getitem__(self, index: Any) -> Any:
        values = np.asarray(self)[index]
        return attach_error(values, self.error[index], self.method) if vars(self) else values

    def __setitem__(self, index: Any, values: Any) -> None:
        vars(self).clear()
        super().__setitem__(index, values)

    def sort(self, *args: Any, **options: Any) -> None:
        """Sort in place, and discard the errors, whose order would not match."""
        vars(self).clear()
        super().sort(*args, **options)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __str__(self) -> str:
        return str(np.asarray(self))

    def __reduce__(self) -> Any:
        values = np.asarray(self)
        return (ArrayWithError, (values, self.error, self.method)) if vars(self) else values.__reduce__()

    def __deepcopy__(self, memo: Any) -> Any:
        return self[...]


def _strip_errors(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, ArrayWithError) else value


def attach_error(values: Any, errors: Any, method: str | None = None) -> Any:
    """Return a `ValueWithError` for a scalar, and an `ArrayWithError` otherwise."""
    return ArrayWithError(values, errors, method) if np.ndim(values) else ValueWithError(values, errors, method)
