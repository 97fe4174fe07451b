"""A builder of textual LLVM IR, driven by Python operators on `Value` objects.

Common subexpressions are eliminated as they are emitted, so no LLVM optimization pass has to run.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeAlias

REAL, INTEGER, BOOLEAN, POINTER = "double", "i64", "i1", "ptr"
WORD_BYTES = 8  # bytes in a real, an integer or a pointer

Operand: TypeAlias = "Value | float"
IntegerOperand: TypeAlias = "Value | int"


def _format_literal(number: float, kind: str) -> str:
    return f"0x{struct.pack('>d', number).hex()}" if kind == REAL else str(int(number))


class Value:
    """An SSA value: a scalar, or a vector with one element per lane. Operators broadcast scalars and Python numbers."""

    __slots__ = ("function", "kind", "name", "negated", "is_vector")

    def __init__(self, function: Function, name: str, kind: str, is_vector: bool) -> None:
        self.function = function
        self.name = name
        self.kind = kind
        self.is_vector = is_vector
        self.negated: Value | None = None  # x, if this value is -x

    @property
    def type(self) -> str:
        return self.function.module.format_type(self.kind, self.is_vector)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def _emit_binary(
        self, real_opcode: str, integer_opcode: str, a: Operand, b: Operand, result_kind: str | None = None
    ) -> Value:
        a, b = self.function.promote_operands(a, b)
        return self.function.emit_pure(
            f"{real_opcode if self.kind == REAL else integer_opcode} {a}, {b.name}", result_kind or a.kind, a.is_vector
        )

    def __add__(self, other: Operand) -> Value:
        return self if self.kind == INTEGER and other == 0 else self._emit_binary("fadd", "add", self, other)

    def __mul__(self, other: Operand) -> Value:
        return self if other == 1 else self._emit_binary("fmul", "mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Operand) -> Value:
        return self._emit_binary("fsub", "sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self._emit_binary("fsub", "sub", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return self._emit_binary("fdiv", "", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self._emit_binary("fdiv", "", other, self)

    def __floordiv__(self, other: IntegerOperand) -> Value:
        return self._emit_binary("", "udiv", self, other)

    def __mod__(self, other: IntegerOperand) -> Value:
        return self._emit_binary("", "urem", self, other)

    def __lshift__(self, bit_count: int) -> Value:
        return self._emit_binary("", "shl", self, bit_count)

    def __rshift__(self, bit_count: int) -> Value:
        return self._emit_binary("", "lshr", self, bit_count)

    def __and__(self, other: IntegerOperand) -> Value:
        return self._emit_binary("", "and", self, other)

    def __or__(self, other: IntegerOperand) -> Value:
        return self._emit_binary("", "or", self, other)

    def __invert__(self) -> Value:
        return self._emit_binary("", "xor", self, -1)

    def __lt__(self, other: Operand) -> Value:
        return self._emit_binary("fcmp olt", "icmp slt", self, other, BOOLEAN)

    def __le__(self, other: Operand) -> Value:
        return self._emit_binary("fcmp ole", "icmp sle", self, other, BOOLEAN)

    def __gt__(self, other: Operand) -> Value:
        return self._emit_binary("fcmp olt", "icmp slt", other, self, BOOLEAN)

    def __ge__(self, other: Operand) -> Value:
        return self._emit_binary("fcmp ole", "icmp sle", other, self, BOOLEAN)

    def equals(self, other: Operand) -> Value:
        return self._emit_binary("fcmp oeq", "icmp eq", self, other, BOOLEAN)

    def is_nan(self) -> Value:
        return self._emit_binary("fcmp uno", "", self, self, BOOLEAN)

    def __neg__(self) -> Value:
        result = self.function.emit_pure(f"fneg {self}", REAL, self.is_vector)
        result.negated = self
        return result

    def __abs__(self) -> Value:
        """Return |x|, skipping a negation so that functions of x and of -x share their instructions."""
        return call_intrinsic("fabs", self.negated or self)

    def cast(self, opcode: str, kind: str) -> Value:
        """Convert to `kind` with the LLVM conversion instruction `opcode`."""
        return self.function.emit_pure(
            f"{opcode} {self} to {self.function.module.format_type(kind, self.is_vector)}", kind, self.is_vector
        )

    def bitcast(self) -> Value:
        """Reinterpret the bits of a real as an integer, or the reverse."""
        return self.cast("bitcast", INTEGER if self.kind == REAL else REAL)

    def truncate_to_integer(self) -> Value:
        """Convert a real to an integer. An out-of-range value gives an arbitrary integer instead of LLVM's poison."""
        return self.function.emit_pure(f"freeze {self.cast('fptosi', INTEGER)}", INTEGER, self.is_vector)

    def offset_by(self, offset: IntegerOperand) -> Value:
        """Return this pointer advanced by `offset` bytes."""
        if offset == 0:
            return self
        offset_value = self.function.as_value(offset, INTEGER)
        return self.function.emit_pure(
            f"getelementptr i8, {self}, {offset_value}", POINTER, self.is_vector or offset_value.is_vector
        )


class Module:
    """An LLVM module, all of whose vectors have the same lane count."""

    def __init__(self, lane_count: int) -> None:
        self.lane_count = lane_count
        self.functions: dict[str, Function] = {}
        self.globals: dict[str, str] = {}

    def format_type(self, kind: str, is_vector: bool) -> str:
        return f"<{self.lane_count} x {kind}>" if is_vector else kind

    def define_function(self, name: str, *parameters: tuple[str, bool], is_exported: bool = False) -> Function:
        """Add an empty function. Each parameter is described by (kind, is_vector)."""
        self.functions[name] = Function(self, name, parameters, is_exported)
        return self.functions[name]

    def define_array(self, numbers: Sequence[float]) -> str:
        """Add a constant array of doubles, and return its global name."""
        name = f"@array.{len(self.globals)}"
        elements = ", ".join(f"double {_format_literal(number, REAL)}" for number in numbers)
        self.globals[name] = f"{name} = private constant [{len(numbers)} x double] [{elements}]"
        return name

    def __str__(self) -> str:
        return "\n".join(map(str, [*self.globals.values(), *self.functions.values()]))


class Function:
    """An LLVM function under construction. Instructions are appended at the end of the current basic block."""

    def __init__(self, module: Module, name: str, parameters: Sequence[tuple[str, bool]], is_exported: bool) -> None:
        self.module = module
        self.name = name
        self.is_exported = is_exported
        self.parameters = [Value(self, f"%p{i}", kind, is_vector) for i, (kind, is_vector) in enumerate(parameters)]
        self.result: Value | None = None
        self.available_values: dict[Hashable, Value] = {}  # the values that dominate the insertion point
        self._loaded_words: dict[Hashable, Value] = {}
        self._entry_instructions: list[str] = []
        self._instructions: list[str] = []
        self._current_block = "entry"
        self._name_count = 0

    def __str__(self) -> str:
        return_type = self.result.type if self.result else "void"
        linkage = "" if self.is_exported else "internal"
        signature = f"define {linkage} {return_type} @{self.name}({', '.join(map(str, self.parameters))}) nounwind {{"
        return "\n".join(
            [signature, "entry:", *self._entry_instructions, *self._instructions, f"ret {self.result or 'void'}", "}"]
        )

    def _make_unique_name(self) -> str:
        self._name_count += 1
        return f"v{self._name_count}"

    def _emit(self, instruction: str, kind: str, is_vector: bool) -> Value:
        value = Value(self, f"%{self._make_unique_name()}", kind, is_vector)
        self._instructions.append(f"{value.name} = {instruction}")
        return value

    def emit_pure(self, instruction: str, kind: str, is_vector: bool) -> Value:
        """Emit an instruction without side effects or memory access, or reuse the result of an identical one."""
        if instruction not in self.available_values:
            self.available_values[instruction] = self._emit(instruction, kind, is_vector)
        return self.available_values[instruction]

    def as_value(self, operand: Operand, kind: str = REAL, is_vector: bool = False) -> Value:
        """Convert `operand` to a `Value`, broadcast to every lane if `is_vector`."""
        if not isinstance(operand, Value):
            operand = Value(self, _format_literal(operand, kind), kind, False)
        if operand.is_vector or not is_vector:
            return operand
        if not operand.name.startswith("%"):
            return Value(self, f"splat ({operand})", operand.kind, True)
        vector_type = self.module.format_type(operand.kind, True)
        first_lane = self.emit_pure(f"insertelement {vector_type} poison, {operand}, i32 0", operand.kind, True)
        mask = f"{self.module.format_type('i32', True)} zeroinitializer"
        return self.emit_pure(f"shufflevector {first_lane}, {vector_type} poison, {mask}", operand.kind, True)

    def promote_operands(self, *operands: Operand, is_vector: bool = False) -> list[Value]:
        """Convert `operands` to values of one common type."""
        kind = REAL
        for operand in operands:
            if isinstance(operand, Value):
                kind, is_vector = operand.kind, is_vector or operand.is_vector
        return [self.as_value(operand, kind, is_vector) for operand in operands]

    def make_lane_indices(self) -> Value:
        """Return the constant vector 0, 1, ..., lane_count - 1."""
        return Value(self, f"<{', '.join(f'i64 {lane}' for lane in range(self.module.lane_count))}>", INTEGER, True)

    def load_word(self, table: Value, word_index: int, kind: str = INTEGER) -> Value:
        """Return a word of the read-only `table`, which must be a parameter. It is loaded once, in the entry block."""
        key = (table.name, word_index, kind)
        if key not in self._loaded_words:
            name = f"%{self._make_unique_name()}"
            self._entry_instructions.append(f"{name}.at = getelementptr i64, {table}, i64 {word_index}")
            self._entry_instructions.append(f"{name} = load {kind}, ptr {name}.at, align 1")
            self._loaded_words[key] = Value(self, name, kind, False)
        return self._loaded_words[key]

    def load(self, address: Value, is_vector: bool = False) -> Value:
        """Load one real, or consecutive reals for all lanes if `is_vector`. A vector of addresses gives a gather."""
        loaded_type = self.module.format_type(REAL, is_vector or address.is_vector)
        if not address.is_vector:
            return self._emit(f"load {loaded_type}, {address}, align 1", REAL, is_vector)
        name = f"llvm.masked.gather.v{self.module.lane_count}f64.v{self.module.lane_count}p0"
        args = [address, self.as_value(1, "i32"), self.as_value(1, BOOLEAN, True), self.as_value(0.0, REAL, True)]
        return self._emit(self.format_external_call(name, loaded_type, args), REAL, True)

    def store(self, address: Value, operand: Operand, is_vector: bool = True) -> None:
        self._instructions.append(f"store {self.as_value(operand, REAL, is_vector)}, {address}, align 1")

    def format_external_call(self, name: str, return_type: str, args: Sequence[Value]) -> str:
        """Declare an LLVM intrinsic or a C library function, and return the instruction that calls it."""
        self.module.globals[name] = f"declare {return_type} @{name}({', '.join(arg.type for arg in args)})"
        return f"call {return_type} @{name}({', '.join(map(str, args))})"

    def call(self, callee: Function, *args: Operand) -> None:
        """Emit a call to a function of this module that returns nothing."""
        values = [
            self.as_value(arg, parameter.kind, parameter.is_vector)
            for arg, parameter in zip(args, callee.parameters, strict=True)
        ]
        self._instructions.append(f"call void @{callee.name}({', '.join(map(str, values))})")

    def _start_block(self, block: str) -> None:
        self._instructions.append(f"{block}:")
        self._current_block = block

    @contextmanager
    def _enter_scope(self) -> Iterator[None]:
        """Enclose code that may be skipped at run time, and whose values are therefore unavailable after it."""
        available_count = len(self.available_values)
        yield
        while len(self.available_values) > available_count:
            self.available_values.popitem()

    @contextmanager
    def _enter_loop(
        self, start: IntegerOperand, stop: IntegerOperand, step: int, carried: list[Value]
    ) -> Iterator[list[Value]]:
        """Emit a counted loop around the `with` body, yielding the counter and the loop-carried values.

        The body assigns the next values to `carried`, which holds the final values after the loop.
        """
        entry_block, body_block, exit_block = self._current_block, self._make_unique_name(), self._make_unique_name()
        initial_values = [self.as_value(start, INTEGER), *carried]
        self._instructions.append(f"br {initial_values[0] < stop}, label %{body_block}, label %{exit_block}")
        self._start_block(body_block)
        # Reserve the phi instructions, whose incoming values are known only after the body has been emitted.
        phi_values = [self._emit("", value.kind, value.is_vector) for value in initial_values]
        phi_index = len(self._instructions) - len(initial_values)
        with self._enter_scope():
            yield phi_values
            next_values = [phi_values[0] + step, *carried]
            self._instructions.append(f"br {next_values[0] < stop}, label %{body_block}, label %{exit_block}")
        phi_instructions = [
            f"phi {a.type} [{a.name}, %{entry_block}], [{b.name}, %{self._current_block}]"
            for a, b in zip(initial_values, next_values)
        ]
        self._instructions[phi_index : phi_index + len(initial_values)] = [
            f"{value.name} = {phi}" for value, phi in zip(phi_values, phi_instructions)
        ]
        self._start_block(exit_block)
        carried[:] = [self._emit(phi, value.kind, value.is_vector) for phi, value in zip(phi_instructions[1:], carried)]

    def emit_loop(self, start: IntegerOperand, stop: IntegerOperand, step: int = 1) -> Iterator[Value]:
        """Emit a loop over `range(start, stop, step)`. The Python loop body runs once, to emit the native loop body."""
        with self._enter_loop(start, stop, step, []) as (counter,):
            yield counter

    def emit_fold(
        self, start: IntegerOperand, stop: IntegerOperand, initial: Operand, step: Callable[[Value, Value], Value]
    ) -> Value:
        """Emit `value = step(value, i)` for i in `range(start, stop)`, and return the final value."""
        carried = [self.as_value(initial, REAL, True)]
        with self._enter_loop(start, stop, 1, carried) as (counter, value):
            carried[0] = self.as_value(step(value, counter), REAL, True)
        return carried[0]

    def emit_branches(self, condition: Value) -> Iterator[bool]:
        """Emit an if-else. Yield True while the true branch is emitted, and then False for the false branch."""
        true_block, false_block, exit_block = (
            self._make_unique_name(),
            self._make_unique_name(),
            self._make_unique_name(),
        )
        self._instructions.append(f"br {condition}, label %{true_block}, label %{false_block}")
        for block in true_block, false_block:
            self._start_block(block)
            with self._enter_scope():
                yield block == true_block
            self._instructions.append(f"br label %{exit_block}")
        self._start_block(exit_block)

    def is_any_lane_set(self, mask: Value) -> Value:
        """Return a scalar condition that is true if any lane of `mask` is."""
        packed_type = f"i{self.module.lane_count}"
        return self.emit_pure(
            f"icmp ne {self.emit_pure(f'bitcast {mask} to {packed_type}', packed_type, False)}, 0", BOOLEAN, False
        )

    def select_lazily(self, mask: Value, emit_slow_path: Callable[[], Value], fast_result: Value) -> Value:
        """Return `select(mask, emit_slow_path(), fast_result)`, skipping the slow path if no lane is set."""
        is_needed = self.is_any_lane_set(mask)
        entry_block, body_block, exit_block = self._current_block, self._make_unique_name(), self._make_unique_name()
        self._instructions.append(f"br {is_needed}, label %{body_block}, label %{exit_block}")
        self._start_block(body_block)
        with self._enter_scope():
            blended = select(mask, emit_slow_path(), fast_result)
        self._instructions.append(f"br label %{exit_block}")
        phi = f"phi {fast_result.type} [{fast_result.name}, %{entry_block}], [{blended.name}, %{self._current_block}]"
        self._start_block(exit_block)
        return self._emit(phi, REAL, True)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    if_true, if_false = condition.function.promote_operands(if_true, if_false, is_vector=condition.is_vector)
    return condition.function.emit_pure(f"select {condition}, {if_true}, {if_false}", if_true.kind, if_true.is_vector)


def call_intrinsic(name: str, *operands: Operand) -> Value:
    """Call the LLVM intrinsic `llvm.<name>`, overloaded for the common type of `operands`."""
    function = next(operand.function for operand in operands if isinstance(operand, Value))
    args = function.promote_operands(*operands)
    kind, is_vector = args[0].kind, args[0].is_vector
    suffix = (f"v{function.module.lane_count}" if is_vector else "") + ("f64" if kind == REAL else kind)
    return function.emit_pure(
        function.format_external_call(f"llvm.{name}.{suffix}", args[0].type, args), kind, is_vector
    )


def multiply_add(a: Operand, b: Operand, c: Operand) -> Value:
    """Return a * b + c, fused if the processor supports it. No other operation is ever fused."""
    return call_intrinsic("fmuladd", a, b, c)


def define_routine(body: Callable[..., Value]) -> Callable[..., Value]:
    """Decorate a function of real vectors so that it is emitted once per module and called instead of inlined."""
    name = f"routine.{body.__name__}"

    @wraps(body)
    def call(*operands: Any) -> Value:
        caller = operands[0].function
        if name not in caller.module.functions:
            callee = caller.module.define_function(name, *[(REAL, True)] * len(operands))
            callee.result = body(*callee.parameters)
        args = caller.promote_operands(*operands, is_vector=True)
        return caller.emit_pure(f"call {args[0].type} @{name}({', '.join(map(str, args))})", REAL, True)

    return call


def wrap_c_function(name: str) -> Callable[..., Value]:
    """Return a routine that applies the C library function `name` to each lane."""

    def call_per_lane(*args: Value) -> Value:
        function = args[0].function
        result = args[0]
        for lane in range(function.module.lane_count):
            scalars = [function.emit_pure(f"extractelement {arg}, i32 {lane}", REAL, False) for arg in args]
            lane_result = function.emit_pure(function.format_external_call(name, REAL, scalars), REAL, False)
            result = function.emit_pure(f"insertelement {result}, {lane_result}, i32 {lane}", REAL, True)
        return result

    call_per_lane.__name__ = f"library.{name}"
    return define_routine(call_per_lane)
