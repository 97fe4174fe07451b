"""The exceptions that users see, each with a cause and, where one is known, a fix; and helpers that build them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

MAX_EXCERPT_CHARACTERS = 160  # a longer line is cropped, so that the carets stay near the error
MAX_LEADING_CHARACTERS = 80  # the maximum length of the excerpt before the start of the span
MAX_VALUE_CHARACTERS = 60  # an option's repr is truncated to this length in an error message
MIN_NAME_SIMILARITY = 0.7  # difflib's ratio; trades missed typos against irrelevant suggestions

MAX_SUGGESTION_CANDIDATES = 5000  # bounds the time spent on suggesting a name


class SourceSpan(NamedTuple):
    """A range of character offsets in the source text of a model or a query."""

    source: str
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source[self.start : self.end]

    @property
    def line_number(self) -> int:
        return self.source.count("\n", 0, self.start) + 1

    def format_excerpt(self) -> str:
        """Return the source line on which the span starts, with carets under the span."""
        line_start = self.source.rfind("\n", 0, self.start) + 1
        line = self.source[line_start:].partition("\n")[0].replace("\t", " ").rstrip()
        column = self.start - line_start
        excerpt_start = max(len(line) - len(line.lstrip()), column - MAX_LEADING_CHARACTERS)
        excerpt = line[excerpt_start : excerpt_start + MAX_EXCERPT_CHARACTERS]
        width = max(1, min(self.end - self.start, len(excerpt) - (column - excerpt_start)))
        return f"    {excerpt}\n    {' ' * (column - excerpt_start)}{'^' * width}"


class PosterioriError(Exception):
    """The base class of every error that posteriori raises for invalid input or failed inference.

    Parameters
    ----------
    cause : str
        What is wrong.
    at : SourceSpan, optional
        The location in the model or query. The message then quotes that line.
    fix : str, optional
        What to do about it.

    Attributes
    ----------
    cause, at, fix
        The arguments, from which the message is composed.
    """

    def __init__(self, cause: str, *, at: SourceSpan | None = None, fix: str | None = None) -> None:
        self.cause, self.at, self.fix = cause, at, fix
        lines = [f"line {at.line_number}: {cause}", at.format_excerpt()] if at else [cause]
        super().__init__("\n".join([*lines, fix] if fix else lines))


class ModelError(PosterioriError):
    """The text of a model or a query is invalid.

    See Also
    --------
    PosterioriError : The attributes `cause`, `at` and `fix`.
    """


class DataError(PosterioriError):
    """The data cannot be read, or are incompatible with the model.

    See Also
    --------
    PosterioriError : The attributes `cause`, `at` and `fix`.
    """


class InferenceError(PosterioriError):
    """The requested quantity does not exist, or could not be computed to the tolerance.

    Attributes
    ----------
    attempt : object or None
        The best result that was obtained, if any. It failed its diagnostics and is not reliable.

    See Also
    --------
    PosterioriError : The attributes `cause`, `at` and `fix`.
    """

    attempt: Any = None


class ImpossibleDataError(PosterioriError):
    """The data have zero probability under the model. A model comparison gives such a model zero evidence."""


class OutOfSupportError(ImpossibleDataError, DataError):
    """An observed value is outside the support of its distribution."""


class ZeroLikelihoodError(ImpossibleDataError, InferenceError):
    """The likelihood is zero at every value of the latent variables that was evaluated."""


class ResourceErrorGuard:
    """A context manager that converts RecursionError to ModelError, and MemoryError to InferenceError."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if isinstance(error, RecursionError):
            raise ModelError(
                "a formula chains too many operations to be analysed",
                fix="Put its parts in a list, and reduce that with sum, min or max.",
            ) from None
        if isinstance(error, MemoryError):
            raise InferenceError(
                "the model needs more memory than there is", fix="Use shorter vectors, or fewer rows at a time."
            ) from None


def check_option(name: str, value: Any, is_valid: bool, requirement: str) -> None:
    """Raise PosterioriError unless `is_valid`. A bool is always rejected, although Python treats it as a number."""
    if isinstance(value, bool) or not is_valid:
        raise PosterioriError(f"{name} is {repr(value)[:MAX_VALUE_CHARACTERS]}, but it must be {requirement}")


def validate_seed(seed: Any) -> int:
    """Return `seed` as a nonnegative int, with 0 for None, or raise PosterioriError."""
    is_valid = seed is None or (isinstance(seed, Integral) and int(seed) >= 0)
    check_option("seed", seed, is_valid, "a non-negative integer")
    return int(seed or 0)


def find_closest_name(name: str, candidates: Iterable[str], cutoff: float = MIN_NAME_SIMILARITY) -> str | None:
    """Return the candidate most similar to `name`, ignoring case, or None if no similarity reaches `cutoff`."""
    from difflib import get_close_matches

    names_by_casefold = {candidate.casefold(): candidate for candidate in candidates}
    matches = get_close_matches(name.casefold(), names_by_casefold, n=1, cutoff=cutoff)
    return names_by_casefold[matches[0]] if matches else None


def suggest_name(
    name: Any, candidates: Iterable[Any], otherwise: str | None = None, cutoff: float = MIN_NAME_SIMILARITY
) -> str | None:
    """Return "Did you mean ...?" with the candidate closest to `name`, or `otherwise` if none is close."""
    closest_name = find_closest_name(str(name), map(str, islice(candidates, MAX_SUGGESTION_CANDIDATES)), cutoff)
    return f"Did you mean {closest_name}?" if closest_name else otherwise


class DeadlineExceeded(Exception):
    """The time limit has passed."""


class NotBatchableError(Exception):
    """The model's shape depends on the rows of each group, so the groups cannot be fitted as one batch."""


class WeightedLatentError(DataError):
    """A latent variable has one value for each row, so a frequency weight cannot replace the repetition of a row."""

    @classmethod
    def for_name(cls, name: str) -> WeightedLatentError:
        """Return the error for the variable or expression `name`."""
        fix = "Repeat each row as often as it occurred."
        return cls(f"{name} has one latent variable per row, so rows cannot be counted", fix=fix)


class EngineFailure(NamedTuple):
    """The reason why an engine produced no result. It is returned, not raised, so that another engine can be tried."""

    reason: str
    fix: str | None = None
    is_final: bool = False  # True if no other engine can succeed either, as when the posterior is improper
