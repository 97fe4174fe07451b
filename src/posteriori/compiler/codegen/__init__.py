"""Compilation of graphs to SIMD machine code through LLVM, with one evaluation point in each vector lane.

`schedule` fuses the graph into loops over rows, and `memory` assigns storage to their values. `loop_emitter` emits each
loop as LLVM IR from the tables in `lowering_rules`, and `driver` adds the loop over points. `jit` compiles the IR,
`runner` executes it on threads, and `kernel` is the interface to Python.
"""

from posteriori.compiler.codegen.kernel import BoundKernel, Kernel, compile_kernel
from posteriori.compiler.codegen.partition import partition_graph

__all__ = ["BoundKernel", "Kernel", "compile_kernel", "partition_graph"]
