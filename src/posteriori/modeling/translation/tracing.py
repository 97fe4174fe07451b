"""Tracing of a user's Python function: it runs once on tracer objects that record each NumPy operation on a tape.

Only the tape is stored. It is replayed on graph nodes wherever the model calls the function.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from traceback import walk_tb
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from posteriori.compiler.graph import elementwise as ew
from posteriori.compiler.graph import special
from posteriori.compiler.graph.node import Node, constant
from posteriori.errors import ModelError
from posteriori.modeling.notation.parser import Expression
from posteriori.modeling.notation.symbol_table import ParsedModel
from posteriori.modeling.translation.functions import OPERATORS, UNARY_FUNCTIONS

CallSignature = tuple[str | None, ...]  # the keyword of each argument, or None if it is positional

_COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
_BOOLEAN_OPERATIONS: dict[str, Callable[..., Node]] = {
    **{name: OPERATORS[symbol] for name, symbol in _COMPARISONS.items()},
    **{f"logical_{keyword}": OPERATORS[keyword] for keyword in ("and", "or", "not")},
}
_BITWISE_TO_LOGICAL = {"bitwise_and": "logical_and", "bitwise_or": "logical_or", "invert": "logical_not"}
_BUILTIN_UFUNCS = ("exp", "log", "log10", "log1p", "expm1", "sqrt", "floor", "sin", "cos", "tan", "tanh", "logit")
# The function that builds the graph node of each traceable operation, keyed by its NumPy or SciPy name.
TRACEABLE_OPERATIONS: dict[str, Callable[..., Node]] = {
    **_BOOLEAN_OPERATIONS,
    **{name: UNARY_FUNCTIONS[name] for name in _BUILTIN_UFUNCS},
    "add": ew.add,
    "subtract": ew.sub,
    "multiply": ew.mul,
    "divide": ew.div,
    "power": ew.power,
    "float_power": ew.power,
    "negative": ew.neg,
    "positive": lambda x: x,
    "absolute": ew.absolute,
    "fabs": ew.absolute,
    "square": ew.square,
    "reciprocal": lambda x: 1 / x,
    "minimum": ew.minimum,
    "maximum": ew.maximum,
    "where": ew.where,
    "sign": lambda x: ew.less(0, x) - ew.less(x, 0),
    "ceil": lambda x: -ew.floor(-x),
    "hypot": lambda a, b: ew.sqrt(ew.square(a) + ew.square(b)),
    "exp2": lambda x: ew.exp(math.log(2) * x),
    "log2": lambda x: ew.log(x) / math.log(2),
    "logaddexp": ew.logaddexp,
    "sinh": lambda x: (ew.expm1(x) - ew.expm1(-x)) / 2,
    "cosh": lambda x: (ew.exp(x) + ew.exp(-x)) / 2,
    "arctan": ew.atan,
    "arcsin": lambda x: 2 * ew.atan(x / (1 + ew.sqrt((1 - x) * (1 + x)))),
    "arccos": lambda x: 2 * ew.atan(ew.sqrt((1 - x) / (1 + x))),
    "arctanh": lambda x: (ew.log1p(x) - ew.log1p(-x)) / 2,
    "deg2rad": lambda x: x * (math.pi / 180),
    "radians": lambda x: x * (math.pi / 180),
    "expit": ew.logistic,
    "log_expit": lambda x: -ew.softplus(-x),
    "xlogy": ew.xlogy,
    "gammaln": special.lgamma,
    "log_ndtr": special.log_ndtr,
    "ndtr": lambda x: ew.exp(special.log_ndtr(x)),
    "erfc": lambda x: 2 * ew.exp(special.log_ndtr(-math.sqrt(2) * x)),
}
_SUPPORTED_OPERATION_NAMES = ", ".join(sorted(TRACEABLE_OPERATIONS.keys() - _BOOLEAN_OPERATIONS))
_SUPPORTED_OPERATIONS_FIX = f"It may use arithmetic, comparisons, np.clip and these: {_SUPPORTED_OPERATION_NAMES}."
_SCIPY_STATS_FIX = (
    "Use scipy.special: ndtr(x) for norm.cdf(x), ndtr(-x) for norm.sf(x), log_ndtr(x) for norm.logcdf(x) and expit(x) "
    "for logistic.cdf(x). Write a density as its formula."
)


class Step(NamedTuple):
    """One recorded operation, or the constant `number` if it has no operands.

    Operand indices refer to the arguments of the function, followed by the results of the earlier steps.
    """

    name: str
    operand_indices: tuple[int, ...] = ()
    number: float = 0.0


class Trace(NamedTuple):
    """The recorded steps of a function. They are plain data, so a model can be pickled without its functions."""

    steps: tuple[Step, ...]
    result_index: int

    def __call__(self, *arguments: Node) -> Node:
        """Replay the steps on graph nodes."""
        nodes = list(arguments)
        for name, operand_indices, number in self.steps:
            operands = [nodes[index] for index in operand_indices]
            nodes.append(TRACEABLE_OPERATIONS[name](*operands) if operands else constant(number))
        return nodes[self.result_index]


class Traces(dict[CallSignature, Trace]):
    """The traces of one function, by the signature with which it is called."""


class _Tape:
    """Records the operations that a function applies to its tracers."""

    def __init__(self, function_name: str, argument_count: int) -> None:
        self.function_name = function_name
        self.argument_count = argument_count
        self.steps: list[Step] = []
        self.error: ModelError | None = None  # stored, since the function may catch it and continue

    def raise_error(self, cause: str, fix: str) -> NoReturn:
        """Raise the first error of this trace. `cause` completes the sentence "the function f ..."."""
        self.error = self.error or ModelError(f"the function {self.function_name} {cause}", fix=fix)
        raise self.error

    def _append_step(self, step: Step) -> int:
        self.steps.append(step)
        return self.argument_count + len(self.steps) - 1

    def record_operand(self, value: Any, verb: str = "uses") -> int:
        """Return the operand index of a tracer, or record a number as a constant and return its index."""
        if isinstance(value, _Tracer) and value.tape is self:
            return value.index
        value = value[()] if isinstance(value, np.ndarray) else value
        if not isinstance(value, Real | np.bool_):
            description = "None" if value is None else f"a value of type {type(value).__name__}"
            fix = "It must take scalars and return a scalar: pass columns and vectors in as arguments."
            self.raise_error(f"{verb} {description}", fix)
        return self._append_step(Step("number", number=float(value)))

    def record_operation(self, name: str, *operands: Any) -> _Tracer:
        """Record the ufunc `name` applied to `operands`, and return the tracer of its result."""
        boolean_mask = [
            isinstance(operand, bool | np.bool_) or (isinstance(operand, _Tracer) and operand.is_boolean)
            for operand in operands
        ]
        if all(boolean_mask):
            name = _BITWISE_TO_LOGICAL.get(name, name)
            if name == "add":
                fix = "Write a | b for a logical or, or 1.0 * a + b for a count."
                self.raise_error("adds two conditions, which NumPy and Python do differently", fix)
        if name not in TRACEABLE_OPERATIONS:
            self.raise_error(f"uses {name}, which cannot be traced", _SUPPORTED_OPERATIONS_FIX)
        if name == "where":
            is_boolean = all(boolean_mask[1:])
        elif name in ("multiply", "minimum", "maximum"):
            is_boolean = all(boolean_mask)
        else:
            is_boolean = name in _BOOLEAN_OPERATIONS
        index = self._append_step(Step(name, tuple(map(self.record_operand, operands))))
        return _Tracer(self, index, is_boolean)


class _Tracer(NDArrayOperatorsMixin):
    """A symbolic scalar. NumPy operations on it are recorded, and anything that needs its value raises ModelError."""

    def __init__(self, tape: _Tape, index: int, is_boolean: bool = False) -> None:
        self.tape = tape
        self.index = index
        self.is_boolean = is_boolean

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            feature = f"{ufunc.__name__}.{method}" if method != "__call__" else f"{next(iter(options))}= in a ufunc"
            self.tape.raise_error(
                f"uses {feature}", "Call ufuncs directly, and put sums over rows or elements in the model."
            )
        return self.tape.record_operation(ufunc.__name__, *inputs)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, options: Any) -> Any:
        if function is np.where and len(args) == 3:
            return self.tape.record_operation("where", *args)
        if function is np.clip and len(args) == 3 and not options:
            x, low, high = args
            x = x if low is None else np.maximum(x, low)
            return x if high is None else np.minimum(x, high)
        self.tape.raise_error(f"uses np.{function.__name__} in a way that cannot be traced", _SUPPORTED_OPERATIONS_FIX)

    def __iadd__(self, other: Any) -> Any:
        """Make `x += 1` fall back on `x = x + 1`, as it does for an immutable number."""
        return NotImplemented

    __isub__ = __imul__ = __itruediv__ = __ipow__ = __iand__ = __ior__ = __iadd__

    def __bool__(self) -> bool:
        fix = "Write np.where(x > 0, a, b) for `if`, np.maximum for max, and & and | for `and` and `or`."
        self.tape.raise_error("branches on a value, which is not known when it is traced", fix)

    def __float__(self, *_: Any) -> NoReturn:
        fix = "Use NumPy's functions, such as np.exp in place of math.exp, and give a loop a fixed length."
        self.tape.raise_error("needs a concrete number, and values are not known when it is traced", fix)

    __int__ = __index__ = __complex__ = __round__ = __floor__ = __ceil__ = __trunc__ = __hash__ = __float__

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        fix = "It works elementwise: pass single elements, as in f(b[0], b[1]), and leave np.array and np.asarray out."
        self.tape.raise_error("treats a value as an array", fix)

    __len__ = __iter__ = __getitem__ = __setitem__ = __array__


def _is_raised_in_scipy_stats(error: Exception) -> bool:
    return any(
        frame.f_globals.get("__name__", "").startswith("scipy.stats") for frame, _ in walk_tb(error.__traceback__)
    )


def trace_function(name: str, function: Callable[..., Any], signature: CallSignature) -> Trace:
    """Call `function` on tracers and return its trace, or raise ModelError with the reason it cannot be traced."""
    tape = _Tape(name, len(signature))
    args = [_Tracer(tape, index) for index, keyword in enumerate(signature) if not keyword]
    kwargs = {keyword: _Tracer(tape, index) for index, keyword in enumerate(signature) if keyword}
    try:
        result_index = tape.record_operand(function(*args, **kwargs), "returns")
    except Exception as error:
        if _is_raised_in_scipy_stats(error):
            cause = f"the function {name} calls scipy.stats, which cannot be traced"
            raise ModelError(cause, fix=_SCIPY_STATS_FIX) from None
        cause = f"the function {name} failed while it was traced, with {type(error).__name__}: {error}"
        fix = "Check its arguments, and that it uses only arithmetic and NumPy's ufuncs."
        raise (tape.error or ModelError(cause, fix=fix)) from (None if error is tape.error else error)
    if tape.error:
        raise tape.error
    return Trace(tuple(tape.steps), result_index)


def _infer_default_signature(function: Callable[..., Any]) -> CallSignature:
    """Return the signature of a call that passes only the required arguments, and at least one."""
    if isinstance(function, np.ufunc):
        return (None,) * function.nin
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return (None,)
    signature = tuple(
        parameter.name if parameter.kind is parameter.KEYWORD_ONLY else None
        for parameter in parameters
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    )
    return signature or (None,)


def _get_call_signature(call: Expression) -> CallSignature:
    return call.keywords or (None,) * len(call.args)


def validate_function_names(functions: Any, reserved_names: Sequence[str]) -> list[str]:
    """Return the keys of `functions`, or raise ModelError unless it maps unreserved identifiers to functions."""
    fix = 'Write it as in functions={"decay": decay}.'
    if not isinstance(functions, Mapping):
        raise ModelError(f"functions must map names to functions, not {type(functions).__name__}", fix=fix)
    for name, function in functions.items():
        if not (isinstance(name, str) and name.isidentifier() and (callable(function) or isinstance(function, Traces))):
            raise ModelError(f"{name!r} in functions must be an identifier that maps to a callable", fix=fix)
        if name in reserved_names:
            raise ModelError(f"{name} is already a built-in function", fix="Rename the entry in functions.")
    return list(functions)


def trace_model_functions(parsed_model: ParsedModel, functions: Mapping[str, Any]) -> dict[str, Traces]:
    """Trace each function for every signature with which the model calls it.

    A function that the model does not call is traced with its required arguments, for use in queries.
    """
    statements = [*parsed_model.statements.values(), *parsed_model.requirements]
    roots = [root for statement in statements for root in (statement.expression, *statement.axes)]
    traces = {name: function if isinstance(function, Traces) else Traces() for name, function in functions.items()}
    for call in (call for root in roots for call in root.find_calls(functions)):
        name, signature = call.value, _get_call_signature(call)
        if signature not in traces[name]:
            try:
                traces[name][signature] = trace_function(name, functions[name], signature)
            except ModelError as error:
                raise ModelError(error.cause, at=call.span, fix=error.fix) from error.__cause__
    for name, function in functions.items():
        if not traces[name]:
            signature = _infer_default_signature(function)
            traces[name][signature] = trace_function(name, function, signature)
    return traces


def apply_trace(traces: Traces, call: Expression, arguments: Sequence[Node]) -> Node:
    """Replay on `arguments` the trace that has the signature of `call`."""
    signature = _get_call_signature(call)
    if signature not in traces:
        templates = [", ".join(f"{keyword}=_" if keyword else "_" for keyword in keywords) for keywords in traces]
        fix = f"Call it as {' or '.join(f'{call.value}({template})' for template in templates)}."
        raise ModelError(f"{call.value} was not traced with this call signature", at=call.span, fix=fix)
    return traces[signature](*arguments)
