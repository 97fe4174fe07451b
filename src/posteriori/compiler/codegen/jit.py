"""Just-in-time compilation of LLVM IR for the host processor. No other module imports llvmlite."""

from __future__ import annotations

import weakref
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm


class Processor(NamedTuple):
    """A compilation target: LLVM's target triple, processor name and feature list."""

    triple: str
    name: str
    features: str

    @property
    def lane_count(self) -> int:
        """The default lane count: two AVX2 or AVX-512 or four Neon registers, to hide instruction latency."""
        return 16 if "+avx512f" in self.features.split(",") else 8

    def create_target_machine(self) -> Any:
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.name, self.features, opt=1, jit=True)


@cache
def detect_host_processor() -> Processor:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems report no features; the processor name then implies them
        features = ""
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


class MachineCode:
    """A compiled LLVM module, whose memory is freed when this object is garbage collected."""

    def __init__(self, ir_text: str) -> None:
        processor = detect_host_processor()
        context = llvm.create_context()  # the global context would never free a module's constants
        module = llvm.parse_assembly(ir_text, context)
        module.triple = processor.triple
        module.verify()
        self._engine = llvm.create_mcjit_compiler(module, processor.create_target_machine())
        self._engine.finalize_object()
        weakref.finalize(self, _close_engine, self._engine, context).atexit = False  # a thread may still be running it

    def get_function_address(self, name: str) -> int:
        return self._engine.get_function_address(name)


def _close_engine(engine: Any, context: Any) -> None:
    engine.close()
    context.close()
