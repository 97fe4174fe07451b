"""Tests of compiled kernels against the NumPy interpreter: array operations, memory layouts, threads and processors."""

import ctypes
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from posteriori.compiler.codegen import compile_kernel, jit, runner
from posteriori.compiler.graph import array_ops, elementwise, linalg
from posteriori.compiler.graph.autodiff import differentiate
from posteriori.compiler.graph.node import (
    constant,
    find_data_subexpressions,
    make_data_leaf,
    make_placeholder,
    make_plate_indices,
)
from posteriori.compiler.graph.plates import make_element_plate
from posteriori.compiler.runtime.program import DataContext, Interpreter
from tests.support.plates import LEVEL_PLATE, ROW_PLATE

WIDE_PLATE = make_element_plate(20)
Y = make_data_leaf("y", ROW_PLATE)
X = make_data_leaf("X", ROW_PLATE, (3,))
WIDE_X = make_data_leaf("W", ROW_PLATE, (20,))
GROUP = make_data_leaf("group", ROW_PLATE)
PARENT_GROUP = make_data_leaf("other", LEVEL_PLATE)
SCALE = make_data_leaf("scale")
A = make_placeholder("a")
B = make_placeholder("b", None, (3,))
WIDE_B = make_placeholder("w", None, (20,))
Z, SQUARE = make_placeholder("z", LEVEL_PLATE), make_placeholder("S", None, (3, 3))
LATENTS = [A, B, WIDE_B, Z, SQUARE]


class KernelCase:
    """A graph, its compiled kernel, and a source of random inputs for both."""

    def __init__(self, outputs, lane_count=None):
        self.outputs, self.data_nodes = outputs, find_data_subexpressions(outputs)
        self.latents = [node for node in LATENTS if any(node in output.placeholders for output in outputs)]
        self.kernel = compile_kernel(outputs, self.data_nodes, self.latents, lane_count)

    def draw_inputs(self, point_count=11, batch_size=1, batched_leaves=(), row_count=13, level_count=3):
        """Return values of the data nodes and of the latents."""
        rng = np.random.default_rng(0)
        lengths = {ROW_PLATE: row_count, LEVEL_PLATE: level_count, WIDE_PLATE: 20}

        def draw_values(node, point_count, batch_size):
            shape = (*node.shape, lengths.get(node.plate, 1), point_count, batch_size)
            if node in (GROUP, PARENT_GROUP):
                return rng.integers(level_count, size=shape) * 1.0
            return rng.normal(size=shape)

        leaves = {
            node.attr: draw_values(node, 1, batch_size if node in batched_leaves else 1)
            for node in (Y, X, WIDE_X, GROUP, PARENT_GROUP, SCALE)
        }
        data_values = DataContext(leaves, lengths, batch_size).evaluate_all(self.data_nodes)
        return data_values, [draw_values(node, point_count, batch_size) for node in self.latents]

    def assert_matches_interpreter(self, data_values, latent_values):
        with np.errstate(all="ignore"):
            expected = Interpreter(self.outputs, [*self.data_nodes, *self.latents])([*data_values, *latent_values])
        for actual, reference in zip(self.kernel(data_values, latent_values), expected, strict=True):
            assert actual.shape[:-2] == reference.shape[:-2]
            assert_allclose(actual, np.broadcast_to(reference, actual.shape), rtol=1e-10, atol=1e-11)


def append_gradient(output):
    return [output, *differentiate(output, [node for node in LATENTS if node in output.placeholders])]


def build_hierarchical_outputs():
    """Return the log density of a hierarchical logistic regression, followed by its gradient."""
    eta = array_ops.gather(A + elementwise.exp(A) * Z, GROUP) + array_ops.dot(X, B)
    return append_gradient(
        array_ops.reduce_sum(Y * eta - elementwise.softplus(eta)) - SCALE * array_ops.reduce_sum(elementwise.square(Z))
    )


@pytest.fixture(scope="module")
def hierarchical_case():
    return KernelCase(build_hierarchical_outputs())


def build_positive_definite_matrix():
    return array_ops.matmul(SQUARE, array_ops.transpose(SQUARE)) + linalg.identity(3)


DIFFERENTIABLE_GRAPHS = {
    "wide dot": lambda: elementwise.tanh(array_ops.dot(WIDE_X, WIDE_B) + A),
    "softmax": lambda: array_ops.logsumexp(X * B) + array_ops.logsumexp(WIDE_X * WIDE_B),
    "outer product": lambda: elementwise.tanh(array_ops.expand_dims(X * B) * WIDE_B * A),
    "reshape": lambda: (
        array_ops.dot(array_ops.transpose(array_ops.reshape(WIDE_X * WIDE_B, (4, 5))), constant([1.0, -2.0, 3.0, 0.5]))
        * A
    ),
    "index by data": lambda: (
        array_ops.take(elementwise.square(B), GROUP)
        * array_ops.take(array_ops.stack(A, Y, 2.0), GROUP)
        * array_ops.take(SQUARE, GROUP)
    ),
    "index by latent": lambda: (
        array_ops.take(X * B, 3 * A) * array_ops.take(WIDE_X, 9 * A) * array_ops.take(constant([1.0, 5.0]), A) * A
    ),
    "long stack": lambda: (
        array_ops.stack(*(A * Y + i for i in range(20)))
        * WIDE_B
        * array_ops.reduce_sum(array_ops.stack(WIDE_B, WIDE_X))
    ),
    "gather twice": lambda: Y * array_ops.gather(elementwise.square(array_ops.gather(Z * B, PARENT_GROUP)), GROUP),
    "gather by latent": lambda: (
        array_ops.gather(elementwise.square(Z), elementwise.less(A, 0))
        * array_ops.gather(Y, 2 * elementwise.less(A, 1))
        * A
    ),
    "segments": lambda: (
        Y
        * array_ops.gather(
            elementwise.square(array_ops.segment_sum(X * B, GROUP, make_plate_indices(LEVEL_PLATE)) + Z), GROUP
        )
    ),
    "plate and elements": lambda: array_ops.dot(
        array_ops.to_vector(
            elementwise.square(Z * array_ops.to_rows(elementwise.tanh(B), make_plate_indices(LEVEL_PLATE))), 3
        ),
        X,
    ),
    "wide plate": lambda: (
        array_ops.to_vector(elementwise.square(array_ops.to_rows(WIDE_B * A, make_plate_indices(WIDE_PLATE))), 20)
        * WIDE_X
    ),
    "cumsum": lambda: (
        elementwise.square(array_ops.cumsum(X * B)) + array_ops.reduce_sum(elementwise.square(array_ops.cumsum(WIDE_B)))
    ),
    "cumsum of rows": lambda: (
        elementwise.square(array_ops.cumsum_rows(X * A)) * array_ops.gather(array_ops.cumsum_rows(Z), GROUP)
    ),
    "max of rows": lambda: elementwise.exp(X * B - array_ops.max_rows(X * B)) * Y,
    "cholesky": lambda: (
        linalg.upper_inverse(
            linalg.cholesky(build_positive_definite_matrix() + linalg.identity(3) * elementwise.square(Y))
        )
        * X
    ),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE_GRAPHS)
def test_array_operation_and_its_gradient_match_the_interpreter(name):
    node = DIFFERENTIABLE_GRAPHS[name]()
    case = KernelCase([node, *append_gradient(array_ops.reduce_sum(node))], lane_count=2)
    case.assert_matches_interpreter(*case.draw_inputs(point_count=3))


def test_matrix_blocks_and_a_failed_cholesky_match_the_interpreter():
    concatenated = linalg.concatenate(SQUARE, array_ops.reshape(X, (1, 3)), SQUARE * A, SQUARE)
    case = KernelCase(
        [
            concatenated,
            linalg.slice_block(concatenated, ((2, 9), (0, 3))),
            linalg.cholesky(SQUARE),
            linalg.upper_inverse(linalg.cholesky(SQUARE)),
        ]
    )
    case.assert_matches_interpreter(*case.draw_inputs())


@pytest.mark.parametrize("lane_count", [2, None])
def test_qr_factorizations_match_the_interpreter(lane_count):
    tall = linalg.concatenate(
        array_ops.reshape(WIDE_X * WIDE_B, (4, 5)),
        array_ops.reshape(elementwise.tanh(WIDE_X + A), (4, 5)),
        linalg.identity(5) * elementwise.exp(A),
    )
    partial_factor = linalg.partial_qr(tall, 2)
    stacked_factor = linalg.stacked_qr_r(linalg.slice_block(partial_factor, ((2, 13), (1, 5))) + 1)
    wide_factor = linalg.qr_r(array_ops.reshape(WIDE_B, (2, 10)))
    case = KernelCase(
        [
            partial_factor,
            linalg.qr_r(tall),
            stacked_factor,
            linalg.qr_r(linalg.concatenate(*[stacked_factor, linalg.identity(4) * A] * 2)),
            wide_factor,
        ],
        lane_count,
    )
    assert {"partial_qr", "qr_r", "stacked_qr_r"} == {node.op for node in case.outputs}
    case.assert_matches_interpreter(*case.draw_inputs(point_count=5))


def test_outputs_may_be_inputs_constants_or_duplicates():
    case = KernelCase(
        [A, Z, X, constant(2.0), constant([1.0, 2.0]), A * Y, A * Y, array_ops.broadcast(A, ROW_PLATE, (2,))]
    )
    case.assert_matches_interpreter(*case.draw_inputs())


def test_deep_graph_does_not_exceed_the_recursion_limit():
    node = WIDE_B
    for _ in range(400):
        node = node * 0.999
    case = KernelCase([array_ops.reduce_sum(node)], lane_count=2)
    case.assert_matches_interpreter(*case.draw_inputs())


def build_random_graph(rng):
    unary = [
        elementwise.tanh,
        elementwise.softplus,
        elementwise.logistic,
        elementwise.neg,
        elementwise.absolute,
        elementwise.atan,
        lambda x: elementwise.log1p(elementwise.square(x)),
        array_ops.sum_rows,
    ]
    unary += [
        lambda x: array_ops.sum_elements(x) if x.shape else array_ops.stack(x, A, 1.0),
        lambda x: array_ops.cumsum(x) if x.shape else x * WIDE_B,
        lambda x: array_ops.take(x, 1) if x.shape else array_ops.cumsum_rows(x),
        lambda x: (
            array_ops.segment_sum(x, GROUP, make_plate_indices(LEVEL_PLATE))
            if x.plate == ROW_PLATE
            else array_ops.gather(x, GROUP)
        ),
    ]
    binary = [
        elementwise.add,
        elementwise.sub,
        elementwise.mul,
        elementwise.multiply_no_nan,
        elementwise.logaddexp,
        lambda a, b: elementwise.where(elementwise.less(A, 0.1), a, b),
    ]
    nodes = [A, B, Z, X * B, Y + A, WIDE_X * WIDE_B]
    while len(nodes) < 18:
        a = nodes[-1 - rng.integers(3)]
        b = nodes[rng.integers(len(nodes))]
        if rng.random() < 0.5:
            nodes.append(rng.choice(unary)(a))
        elif len({a.plate, b.plate} - {None}) < 2 and len({a.shape, b.shape} - {()}) < 2:
            nodes.append(rng.choice(binary)(a, b))
    return [nodes[-2], *append_gradient(array_ops.reduce_sum(nodes[-1]) + array_ops.reduce_sum(nodes[-3]))]


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_and_their_gradients_match_the_interpreter(seed):
    case = KernelCase(build_random_graph(np.random.default_rng(seed)), lane_count=(2, 4)[seed % 2])
    case.assert_matches_interpreter(*case.draw_inputs(point_count=5, batch_size=1 + seed % 3, batched_leaves=(Y,)))


@pytest.mark.parametrize("batched_leaves", [(), (Y, SCALE)])
@pytest.mark.parametrize(
    ("point_count", "batch_size"), [(0, 1), (1, 1), (7, 1), (33, 1), (1, 19), (3, 3), (16, 2), (2, 32)]
)
def test_point_counts_and_batch_sizes_need_not_fill_a_simd_vector(
    hierarchical_case, point_count, batch_size, batched_leaves
):
    data_values, latent_values = hierarchical_case.draw_inputs(point_count, batch_size, batched_leaves)
    if point_count:
        hierarchical_case.assert_matches_interpreter(data_values, latent_values)
    else:
        assert hierarchical_case.kernel(data_values, latent_values)[0].shape == (1, 0, 1)


@pytest.mark.parametrize("row_count", [1, 1023, 1024, 1025, 2500])
def test_one_kernel_accepts_any_row_count(hierarchical_case, row_count):
    hierarchical_case.assert_matches_interpreter(
        *hierarchical_case.draw_inputs(row_count=row_count, level_count=1 + row_count // 100)
    )


def test_kernel_accepts_zero_rows(hierarchical_case):
    case = KernelCase([array_ops.reduce_sum(A * Y), array_ops.max_rows(A * X), A * Y])
    case.assert_matches_interpreter(*case.draw_inputs(row_count=0))
    data_values, latent_values = hierarchical_case.draw_inputs(row_count=0)
    level_gradient = hierarchical_case.kernel(data_values, latent_values)[-1]
    assert_allclose(level_gradient, -2 * data_values[hierarchical_case.data_nodes.index(SCALE)] * latent_values[-1])


@pytest.mark.parametrize("point_count", [1, 16])
def test_indices_may_differ_between_batch_elements(point_count):
    case = KernelCase([array_ops.gather(Z, GROUP) * array_ops.take(B, GROUP)])
    case.assert_matches_interpreter(*case.draw_inputs(point_count, 9, batched_leaves=(GROUP,)))


def copy_unaligned(value):
    copy = np.empty(value.nbytes + 1, np.uint8)[1:].view(float).reshape(value.shape)
    copy[...] = value
    return copy


MEMORY_LAYOUTS = {
    "transposed": np.asfortranarray,
    "reversed": lambda value: np.flip(np.flip(value).copy()),
    "strided": lambda value: np.repeat(value, 2, -1)[..., ::2],
    "broadcast and read-only": lambda value: np.broadcast_to(value[..., :1, :, :1], value.shape),
    "one batch element": lambda value: value[..., :1] if value.ndim == 4 else value,
    "one point": lambda value: value[..., :1, :] if value.ndim == 4 else value,
    "unaligned": copy_unaligned,
    "swapped bytes": lambda value: value.astype(value.dtype.newbyteorder()),
}


@pytest.mark.parametrize("layout", MEMORY_LAYOUTS)
@pytest.mark.parametrize(("point_count", "batch_size"), [(17, 2), (2, 17)])
def test_kernel_accepts_any_memory_layout(hierarchical_case, layout, point_count, batch_size):
    hierarchical_case.assert_matches_interpreter(
        *(
            [MEMORY_LAYOUTS[layout](value) for value in values]
            for values in hierarchical_case.draw_inputs(point_count, batch_size, (Y, SCALE))
        )
    )


def test_out_of_range_index_stays_within_the_plate():
    case = KernelCase([array_ops.gather(Z, GROUP), array_ops.segment_sum(A, GROUP, make_plate_indices(LEVEL_PLATE))])
    index = np.array([-1, 1, 3, -4, 1e18, -1e300, np.inf, np.nan]).reshape(-1, 1, 1)

    def run_kernel(level_count):
        data_values = DataContext({"group": index}, {ROW_PLATE: len(index), LEVEL_PLATE: level_count}).evaluate_all(
            case.data_nodes
        )
        return case.kernel(data_values, [np.ones((1, 1, 1)), np.arange(level_count).reshape(level_count, 1, 1)])

    gathered, counts = run_kernel(3)
    assert gathered.ravel()[:3].tolist() == [2, 1, 2]
    assert set(gathered.ravel()) <= {0, 1, 2}
    assert counts.sum() == len(index)
    with pytest.raises(IndexError, match="empty"):
        run_kernel(0)


def test_mismatched_shapes_raise_value_error(hierarchical_case):
    data_values, latent_values = hierarchical_case.draw_inputs()
    with pytest.raises(ValueError, match="plate row"):
        hierarchical_case.kernel(
            [
                value[..., :5, :, :] if node is Y else value
                for node, value in zip(hierarchical_case.data_nodes, data_values)
            ],
            latent_values,
        )
    with pytest.raises(ValueError, match="points"):
        hierarchical_case.kernel(data_values, [latent_values[0][..., :2, :], *latent_values[1:]])
    case = KernelCase([array_ops.to_vector(Z, 3)])
    with pytest.raises(ValueError, match="4 rows"):
        case.kernel(*case.draw_inputs(level_count=4))


@pytest.mark.parametrize("max_job_size", [3e4, 1e6], ids=["by rows", "by points"])
def test_work_is_divided_among_threads(monkeypatch, max_job_size):
    monkeypatch.setattr(runner, "MAX_JOB_COST", max_job_size)
    case = KernelCase(
        [
            *build_hierarchical_outputs(),
            array_ops.max_rows(A * Y),
            array_ops.cumsum_rows(elementwise.exp(array_ops.reduce_sum(Z)) * Y),
            X * B,
        ],
        lane_count=4,
    )
    case.assert_matches_interpreter(*case.draw_inputs(point_count=39, batch_size=2, batched_leaves=(Y,), row_count=500))
    (call,) = case.kernel._calls.values()
    assert len(call.launch_config.block_ranges) > 1
    assert (call.launch_config.row_ranges is not None) == (max_job_size < 1e6)


@pytest.mark.parametrize("point_count", [1, 64])
def test_long_call_selects_a_lane_count_for_its_point_count(monkeypatch, point_count):
    monkeypatch.setattr("posteriori.compiler.codegen.kernel.MIN_LANE_TUNING_COST", 0)
    case = KernelCase(build_hierarchical_outputs())
    case.assert_matches_interpreter(*case.draw_inputs(point_count))
    ((lane_count, _),) = case.kernel._runners
    assert lane_count < case.kernel.lane_count if point_count == 1 else lane_count > case.kernel.lane_count


def test_concurrent_calls_match_sequential_calls(hierarchical_case):
    jobs = [hierarchical_case.draw_inputs(point_count, row_count=2000) for point_count in range(1, 13)]
    with ThreadPoolExecutor(4) as pool:
        concurrent_results = list(pool.map(lambda job: hierarchical_case.kernel(*job)[0], jobs))
    for job, actual in zip(jobs, concurrent_results):
        assert_array_equal(actual, hierarchical_case.kernel(*job)[0])


def test_sum_over_a_million_rows_is_accurate():
    kernel = compile_kernel([array_ops.reduce_sum(A * Y)], [Y], [A])
    (actual,) = kernel([np.broadcast_to(0.1, (10**6, 1, 1))], [np.ones((1, 1, 1))])
    assert_allclose(actual, 1e5, rtol=1e-13)  # Sequential summation has a relative error of 1.3e-11.


@pytest.mark.parametrize("lane_count", [1, 4])
def test_bound_kernel_is_callable_as_a_c_function(lane_count):
    case = KernelCase(build_hierarchical_outputs(), lane_count)
    data_values, latent_values = case.draw_inputs(point_count=lane_count)
    expected = Interpreter(case.outputs, [*case.data_nodes, *case.latents])([*data_values, *latent_values])
    bound_kernel = case.kernel.bind([np.asfortranarray(value) for value in data_values])
    del case
    gc.collect()
    flat_latents = np.concatenate([value.ravel() for value in latent_values])
    outputs = np.empty(bound_kernel.outputs_size)
    scratch = np.full(bound_kernel.scratch_size + 8, np.nan)
    assert (bound_kernel.lane_count, bound_kernel.placeholders_size) == (lane_count, flat_latents.size)
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(bound_kernel.function_address)
    function(flat_latents.ctypes.data, outputs.ctypes.data, bound_kernel.data_address, scratch.ctypes.data)
    assert_allclose(outputs, np.concatenate([value.ravel() for value in expected]), rtol=1e-12)
    assert np.isnan(scratch[bound_kernel.scratch_size :]).all()


def test_bind_requires_one_batch_element_and_every_plate_length(hierarchical_case):
    with pytest.raises(ValueError, match="batch_size=1"):
        hierarchical_case.kernel.bind(hierarchical_case.draw_inputs(batch_size=2, batched_leaves=(Y,))[0])
    kernel = compile_kernel([array_ops.reduce_sum(Z)], [], [Z], lane_count=2)
    with pytest.raises(ValueError, match="level"):
        kernel.bind([])
    assert kernel.bind([], {LEVEL_PLATE: 5}).placeholders_size == 10


def test_kernel_retains_no_data_and_frees_its_code():
    case = KernelCase([A * Y])
    data_values, latent_values = case.draw_inputs()
    case.kernel(data_values, latent_values)
    column_reference = weakref.ref(data_values.pop())
    (engine,) = (kernel_runner._code._engine for kernel_runner in case.kernel._runners.values())
    assert column_reference() is None
    del case
    assert engine.closed


def test_unsupported_graph_does_not_import_llvm():
    script = """if True:
        import sys
        from posteriori.compiler.graph.linalg import least_squares_factor
        from posteriori.compiler.graph.node import make_placeholder
        from posteriori.compiler.codegen import compile_kernel
        from posteriori.compiler.graph.plates import Plate, PlateKind
        z = make_placeholder("z", Plate(PlateKind.ROWS, 0))
        assert compile_kernel([least_squares_factor(z, z)], [], [z]) is None
        assert not {"llvmlite", "scipy"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("lane_count", [3, 16])
@pytest.mark.parametrize("is_baseline", [False, True])
def test_other_lane_counts_and_a_baseline_processor_match_the_interpreter(monkeypatch, lane_count, is_baseline):
    processor = (
        jit.detect_host_processor()._replace(name="generic", features="")
        if is_baseline
        else jit.detect_host_processor()
    )
    monkeypatch.setattr(jit, "detect_host_processor", lambda: processor)
    case = KernelCase([*build_hierarchical_outputs(), array_ops.take(B, A)], lane_count)
    case.assert_matches_interpreter(*case.draw_inputs(point_count=19))


@pytest.mark.parametrize(
    ("processor", "register"),
    [
        (jit.Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f"), "zmm"),
        (jit.Processor("aarch64-unknown-linux-gnu", "generic", "+neon"), ".2d"),
    ],
    ids=["AVX-512", "Arm"],
)
def test_llvm_ir_compiles_to_vector_instructions_on_other_processors(processor, register):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    case = KernelCase(
        [
            *build_hierarchical_outputs(),
            array_ops.take(B, A),
            elementwise.log1p(A) * elementwise.tanh(A) * elementwise.sin(A),
        ]
    )
    module = llvm.parse_assembly(case.kernel.emit_ir(processor.lane_count))
    module.triple = processor.triple
    assert register in processor.create_target_machine().emit_assembly(module)
