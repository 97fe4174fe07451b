"""Contract tests that check, numerically, the properties declared by every entry of the operation table.

A new elementwise operation is covered automatically. Any other operation needs an entry in `SAMPLE_BUILDERS`.
"""

import importlib
import inspect
import math
import pkgutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from posteriori import distributions
from posteriori.compiler.codegen import compile_kernel
from posteriori.compiler.graph import array_ops, linalg
from posteriori.compiler.graph.analysis import (
    extract_affine_form,
    find_nonsmooth_points,
    is_integer_valued,
    prove_concavity,
)
from posteriori.compiler.graph.autodiff import NoDerivativeError, differentiate
from posteriori.compiler.graph.elementwise import exp, register_elementwise, square, tanh
from posteriori.compiler.graph.inversion import invert_expression
from posteriori.compiler.graph.node import (
    OPERATIONS,
    UNBOUNDED,
    constant,
    infer_bounds,
    make_data_leaf,
    make_node,
    make_placeholder,
    make_plate_indices,
    rebuild_node,
)
from posteriori.compiler.graph.plates import make_element_plate
from posteriori.compiler.graph.traits import RowAccess, Smoothness
from posteriori.compiler.runtime import scan
from posteriori.compiler.runtime.program import DataContext, Program
from posteriori.distributions import Exponential, Gamma
from posteriori.distributions.convolution import Convolution
from posteriori.distributions.custom_density import DensityFormula
from posteriori.distributions.numeric_ops import build_bisection
from posteriori.errors import SourceSpan
from tests.support.plates import LEVEL_PLATE, ROW_PLATE

# Distributions register operations when their modules are imported.
for module in pkgutil.walk_packages(distributions.__path__, f"{distributions.__name__}."):
    importlib.import_module(module.name)

ROW_COUNT = 12
LEVEL_COUNT = 3
ELEMENT_PLATE = make_element_plate(3)
PLATE_LENGTHS = {ROW_PLATE: ROW_COUNT, LEVEL_PLATE: LEVEL_COUNT, ELEMENT_PLATE: 3}
GROUP = make_data_leaf("group", ROW_PLATE, bounds=(0.0, LEVEL_COUNT - 1.0))
DATA = {"group": (np.arange(ROW_COUNT) % LEVEL_COUNT).astype(float).reshape(-1, 1, 1)}

POSITIVE_INTERVAL = (0.3, 2.5)  # A range of argument values within the domain of every operation.
SIGNED_INTERVAL = (-2.5, 2.5)
INTERVALS = [POSITIVE_INTERVAL, SIGNED_INTERVAL, (-2.5, -0.3), (0.01, 0.2), (3.0, 40.0)]
FINITE_DIFFERENCE_STEP = 1e-6
ROUNDING_TOLERANCE = 1e-12
TALL_SHAPE = (8, 5)  # A matrix shape too large for a factorization to be unrolled into other operations.


def make_argument(name="x", shape=(), plate=ROW_PLATE):
    return make_placeholder(name, plate, shape)


def build_sample_scan():
    state = make_argument("state")
    carry = scan.Carry(tanh(0.5 * state + make_argument()), make_argument("initial", plate=None))
    # Only requested outputs are stored for every row, so the next state is requested too.
    output, _ = scan.build_scan({state: carry}, [state, carry.next_value], ROW_PLATE)
    return output.args[0]


def build_sample_log_integral():
    x, log_precision = make_placeholder("integration variable"), make_placeholder("log precision")
    formula = DensityFormula(-exp(log_precision) * square(x), x, [log_precision], SourceSpan("", 0, 0))
    return OPERATIONS["log_integral"].build(constant(-1), constant(2), make_argument(), formula)


SCALAR = make_argument()
VECTOR = make_argument(shape=(3,))
MATRIX = make_argument(shape=(3, 3))
OTHER_VECTOR = make_argument("y", (3,))
TALL_MATRIX = make_argument(shape=TALL_SHAPE)

# Maps an operation name to a function that builds a node of that operation, with placeholders as varying arguments.
SAMPLE_BUILDERS = {
    "broadcast_plate": lambda: array_ops.broadcast_plate(make_argument(plate=None), make_plate_indices(ROW_PLATE)),
    "broadcast_shape": lambda: array_ops.broadcast_shape(VECTOR, (2, 3)),
    "broadcast": lambda: array_ops.broadcast(VECTOR, ROW_PLATE, (2, 3)),
    "reshape": lambda: array_ops.reshape(MATRIX, (9,)),
    "transpose": lambda: array_ops.transpose(MATRIX),
    "stack": lambda: array_ops.stack(VECTOR, OTHER_VECTOR),
    "take": lambda: array_ops.take(MATRIX, GROUP),
    "sum_elements": lambda: array_ops.sum_elements(MATRIX),
    "max_elements": lambda: array_ops.max_elements(VECTOR),
    "cumsum": lambda: array_ops.cumsum(MATRIX),
    "dot": lambda: array_ops.dot(MATRIX, OTHER_VECTOR),
    "sum_rows": lambda: array_ops.sum_rows(VECTOR),
    "max_rows": lambda: array_ops.max_rows(VECTOR),
    "gather": lambda: array_ops.gather(make_argument(plate=LEVEL_PLATE), GROUP),
    "segment_sum": lambda: array_ops.segment_sum(VECTOR, GROUP, make_plate_indices(LEVEL_PLATE)),
    "to_rows": lambda: array_ops.to_rows(make_argument(shape=(3,), plate=None), make_plate_indices(ELEMENT_PLATE)),
    "to_vector": lambda: array_ops.to_vector(SCALAR, ROW_COUNT),
    "cumsum_rows": lambda: array_ops.cumsum_rows(VECTOR),
    "qr_r": lambda: linalg.qr_r(TALL_MATRIX),
    "partial_qr": lambda: linalg.partial_qr(TALL_MATRIX, 2),
    "concatenate": lambda: linalg.concatenate(VECTOR, OTHER_VECTOR),
    "slice_block": lambda: linalg.slice_block(MATRIX, ((0, 2), (1, 3))),
    "stacked_qr_r": lambda: linalg.stacked_qr_r(TALL_MATRIX),
    "least_squares_factor": lambda: linalg.least_squares_factor(SCALAR, OTHER_VECTOR),
    "segment_qr_r": lambda: linalg.segment_qr_r(VECTOR, GROUP, make_plate_indices(LEVEL_PLATE)),
    "upper_inverse": lambda: linalg.upper_inverse(MATRIX),
    "cholesky": lambda: linalg.cholesky(MATRIX),
    "flip": lambda: scan.flip(VECTOR),
    "lag": lambda: scan.lag(SCALAR, make_argument("initial", plate=None)),
    "scan": build_sample_scan,
    "bisection": lambda: build_bisection(lambda root: root - SCALAR, constant(-1), constant(4)),
    "log_integral": build_sample_log_integral,
    "convolution": lambda: Convolution([Gamma(2, 1), Exponential(3)], [constant(1)] * 2, [1, 1]).log_density(SCALAR),
    # The two sum operations are elementwise, but some of their arguments must be ordered integers.
    "beta_binomial_sum": lambda: OPERATIONS["beta_binomial_sum"].build(1, 4, 9, SCALAR, make_argument("y")),
    "hypergeometric_sum": lambda: OPERATIONS["hypergeometric_sum"].build(0, GROUP, 20, 7, 6),
}
COMPOSITE_OPERATIONS = {"broadcast"}  # Operations whose constructors return nodes of other operations.


def count_arguments(operation):
    """Return the arity of an elementwise operation, from the signature of `partials` or of `evaluate`."""
    if isinstance(operation.evaluate, np.ufunc):
        return operation.evaluate.nin
    if operation.partials:
        parameters = inspect.signature(operation.partials).parameters.values()
        if all(parameter.kind is not parameter.VAR_POSITIONAL for parameter in parameters):
            return len(parameters) - 1
    return len(inspect.signature(operation.evaluate).parameters)


def build_sample_node(name):
    if name in SAMPLE_BUILDERS:
        return SAMPLE_BUILDERS[name]()
    operation = OPERATIONS[name]
    assert operation.is_elementwise, f"the operation {name!r} needs an entry in SAMPLE_BUILDERS"
    return operation.build(*(make_argument(index) for index in range(count_arguments(operation))))


def get_value_shape(node):
    return (*node.shape, PLATE_LENGTHS.get(node.plate, 1), 1, 1)


def evaluate_node(node, values):
    program = Program([node], list(values))
    with np.errstate(all="ignore"):
        (result,) = program(DataContext(DATA, PLATE_LENGTHS), list(values.values()))
    return np.broadcast_to(result, get_value_shape(node))


def draw_values(node, rng, interval=POSITIVE_INTERVAL):
    """Return a uniform random value for each placeholder argument of `node`."""
    values = {arg: rng.uniform(*interval, get_value_shape(arg)) for arg in node.args if arg.op == "placeholder"}
    if node.op == "cholesky":  # the domain is the symmetric positive definite matrices
        values = {
            arg: np.einsum("ki...,kj...->ij...", value, value) + np.eye(3)[..., None, None, None]
            for arg, value in values.items()
        }
    return values


def assert_linear(node, arguments, rng):
    """Assert that `node` is jointly linear in `arguments`, with its other arguments fixed."""
    first = draw_values(node, rng, SIGNED_INTERVAL)
    second = first | {arg: rng.normal(size=first[arg].shape) for arg in arguments}
    combination = first | {arg: 0.7 * first[arg] - 1.9 * second[arg] for arg in arguments}
    expected = 0.7 * evaluate_node(node, first) - 1.9 * evaluate_node(node, second)
    assert_allclose(evaluate_node(node, combination), expected, atol=ROUNDING_TOLERANCE)


def parametrize_operations(predicate=lambda operation: True):
    """Parametrize a test by the name of each operation that satisfies `predicate`."""
    return pytest.mark.parametrize("name", sorted(name for name in OPERATIONS if predicate(OPERATIONS[name])))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def node(name):
    return build_sample_node(name)


@pytest.fixture
def temporary_name(request):
    """Yield an operation name, and remove it from the operation table after the test."""
    yield request.node.name
    OPERATIONS.pop(request.node.name, None)


def test_every_sample_builder_names_a_registered_operation():
    assert SAMPLE_BUILDERS.keys() <= OPERATIONS.keys()


@parametrize_operations()
def test_operation_has_sample_arguments_with_a_finite_result(name, node, rng):
    assert node.op == name or name in COMPOSITE_OPERATIONS
    assert np.isfinite(evaluate_node(node, draw_values(node, rng))).all()


@parametrize_operations()
def test_rebuilding_a_node_returns_the_same_node(node):
    assert rebuild_node(node, node.args) is node


@pytest.mark.parametrize("interval", INTERVALS, ids=str)
@parametrize_operations(lambda operation: operation.bounds_rule)
def test_bounds_contain_the_values(name, node, interval, rng):
    values = draw_values(node, rng, interval)
    lower, upper = infer_bounds(name, [interval if arg in values else arg.bounds for arg in node.args])
    if math.isnan(lower):  # NaN bounds impose no constraint.
        assert interval != POSITIVE_INTERVAL
        return
    corner_values = {arg: rng.choice(interval, value.shape) for arg, value in values.items()}
    for result in evaluate_node(node, values), evaluate_node(node, corner_values):
        tolerance = ROUNDING_TOLERANCE * np.abs(result)
        assert not (result < lower - tolerance).any()
        assert not (result > upper + tolerance).any()


@pytest.mark.parametrize("interval", [POSITIVE_INTERVAL, (-0.9, 0.9)], ids=str)
@parametrize_operations(lambda operation: operation.partials or operation.pullback)
def test_derivative_matches_finite_differences(node, interval, rng):
    values = draw_values(node, rng, interval)
    weight = make_placeholder("weight", node.plate, node.shape)
    weight_value = rng.normal(size=get_value_shape(node))
    gradients = differentiate(array_ops.reduce_sum(weight * node), list(values))
    is_elementwise = OPERATIONS[node.op].is_elementwise
    for (arg, value), gradient in zip(values.items(), gradients):
        direction = rng.normal(size=value.shape)
        if node.op == "cholesky":
            direction = direction + direction.swapaxes(0, 1)
        above = evaluate_node(node, values | {arg: value + FINITE_DIFFERENCE_STEP * direction})
        below = evaluate_node(node, values | {arg: value - FINITE_DIFFERENCE_STEP * direction})
        with np.errstate(invalid="ignore"):
            expected = weight_value * (above - below) / (2 * FINITE_DIFFERENCE_STEP)
        actual = evaluate_node(gradient, values | {weight: weight_value}) * direction
        if not is_elementwise:
            actual, expected = actual.sum(keepdims=True).ravel(), expected.sum(keepdims=True).ravel()
        # Negative arguments are outside the domains of some operations, or of their derivatives.
        is_compared = (np.isfinite(actual) & np.isfinite(expected)) | (interval == POSITIVE_INTERVAL)
        assert_allclose(actual[is_compared], expected[is_compared], rtol=1e-5, atol=1e-7, equal_nan=False)


@parametrize_operations(lambda operation: not operation.partials and not operation.pullback)
def test_operation_without_a_derivative_rule_raises(name, node):
    if name not in COMPOSITE_OPERATIONS:
        with pytest.raises(NoDerivativeError, match=name):
            differentiate(array_ops.reduce_sum(node), list(node.placeholders))


@parametrize_operations(lambda operation: operation.traits.row_access is not RowAccess.ANY_ROW)
def test_perturbing_one_row_changes_only_the_declared_rows(name, node, rng):
    row_access = OPERATIONS[name].traits.row_access
    values = draw_values(node, rng)
    original = evaluate_node(node, values)
    perturbed_index = 1
    for arg, value in values.items():
        perturbed = value.copy()
        if row_access is RowAccess.ELEMENTS:
            perturbed[perturbed_index] += 0.5
        elif arg.plate:
            assert node.plate == arg.plate
            perturbed[..., perturbed_index, :, :] += 0.5
        changes = np.abs(evaluate_node(node, values | {arg: perturbed}) - original)
        changed_indices = np.nonzero(changes > ROUNDING_TOLERANCE)[array_ops.PLATE_AXIS]
        if row_access is RowAccess.EARLIER_ROWS:
            assert (changed_indices >= perturbed_index).all()
        else:
            assert (changed_indices == perturbed_index).all()


@parametrize_operations(lambda operation: operation.is_linear)
def test_linear_operation_is_linear_in_its_first_argument(node, rng):
    assert_linear(node, node.args[:1], rng)


@parametrize_operations(lambda operation: operation.traits.is_additive)
def test_additive_operation_is_jointly_linear(node, rng):
    assert_linear(node, node.args, rng)


@parametrize_operations(lambda operation: operation.traits.is_bilinear)
def test_bilinear_operation_is_linear_in_each_argument(node, rng):
    assert len(node.args) == 2
    for arg in node.args:
        assert_linear(node, [arg], rng)


@parametrize_operations(lambda operation: operation.traits.inverse)
def test_inverse_undoes_a_strictly_increasing_operation(node):
    inverse = node.traits.inverse
    lower = max(inverse.domain[0], -3.0 if node.traits.domain_minimum is None else node.traits.domain_minimum)
    x = np.linspace(lower, min(inverse.domain[1], 3.0), ROW_COUNT + 2)[1:-1].reshape(-1, 1, 1)
    y = evaluate_node(node, {node.args[0]: x})
    assert (np.diff(y, axis=0) > 0).all()
    assert inverse.image[0] <= y.min() <= y.max() <= inverse.image[1]
    assert_allclose(evaluate_node(inverse.build(SCALAR), {SCALAR: y}), x, rtol=1e-10)


@parametrize_operations(lambda operation: operation.traits.increasing_convexity)
def test_operation_is_increasing_with_the_declared_convexity(node, rng):
    minimum = node.traits.domain_minimum
    interval = (-4.0 if minimum is None else minimum, 4.0)
    first, second = draw_values(node, rng, interval), draw_values(node, rng, interval)
    at_first = evaluate_node(node, first)
    for arg, value in first.items():
        assert (evaluate_node(node, first | {arg: value + 0.1}) > at_first).all()
    at_midpoint = evaluate_node(node, {arg: (first[arg] + second[arg]) / 2 for arg in first})
    jensen_gap = (at_first + evaluate_node(node, second)) / 2 - at_midpoint
    assert (node.traits.increasing_convexity * jensen_gap >= -ROUNDING_TOLERANCE).all()


# `is_integer_valued` also relies on linear operations to preserve integers.
@parametrize_operations(lambda operation: operation.traits.preserves_integers or operation.is_linear)
def test_integer_arguments_give_an_integer_result(node, rng):
    values = {arg: value.round() for arg, value in draw_values(node, rng, (-9.0, 9.0)).items()}
    result = evaluate_node(node, values)
    assert_array_equal(result, result.round())


@parametrize_operations(lambda operation: operation.traits.smoothness is Smoothness.STEP)
def test_step_function_is_integer_valued(node, rng):
    result = evaluate_node(node, draw_values(node, rng, SIGNED_INTERVAL))
    assert_array_equal(result, result.round())


@parametrize_operations(lambda operation: operation.traits.domain_minimum is not None)
def test_operation_is_undefined_only_below_its_domain_minimum(node):
    offsets = np.geomspace(1e-9, 1e3, ROW_COUNT).reshape(-1, 1, 1)
    assert np.isnan(evaluate_node(node, {node.args[0]: node.traits.domain_minimum - offsets})).all()
    assert np.isfinite(evaluate_node(node, {node.args[0]: node.traits.domain_minimum + offsets})).all()


@parametrize_operations(lambda operation: operation.traits.locate_break)
def test_break_expression_is_zero_at_the_kink(node, rng):
    """Every non-smooth operation has a kink or a jump where all its arguments are zero."""
    directions = draw_values(node, rng, (-0.5, 0.5))
    origin = {arg: np.zeros_like(direction) for arg, direction in directions.items()}
    opposite = {arg: -direction for arg, direction in directions.items()}
    second_difference = (
        evaluate_node(node, directions) - 2 * evaluate_node(node, origin) + evaluate_node(node, opposite)
    )
    assert (np.abs(second_difference) > ROUNDING_TOLERANCE).all()
    break_expression = node.traits.locate_break(node)
    assert not evaluate_node(break_expression, origin).any()
    assert evaluate_node(break_expression, directions).any()


def test_linearity_check_rejects_a_slightly_nonlinear_operation(temporary_name, rng):
    build = register_elementwise(temporary_name, lambda x: x + 1e-5 * x * x, None)
    with pytest.raises(AssertionError):
        assert_linear(build(SCALAR), [SCALAR], rng)


def test_array_operation_without_sample_arguments_fails_the_contract(temporary_name):
    array_ops.register_operation(temporary_name, np.negative)(lambda x: x)
    with pytest.raises(AssertionError, match="SAMPLE_BUILDERS"):
        build_sample_node(temporary_name)


def test_registering_a_name_twice_raises():
    with pytest.raises(ValueError, match="already registered"):
        register_elementwise("exp", np.exp, None)


@pytest.mark.parametrize("is_elementwise", [True, False])
def test_operation_that_declares_nothing_gets_conservative_defaults(temporary_name, is_elementwise, rng):
    if is_elementwise:
        build = register_elementwise(temporary_name, np.negative, None)
    else:

        @array_ops.register_operation(temporary_name, np.negative)
        def build(x):
            return make_node(temporary_name, (x,), x.plate, x.shape)

    node = build(SCALAR)
    assert node.bounds == UNBOUNDED
    assert node.traits.row_access is (RowAccess.SAME_ROW if is_elementwise else RowAccess.ANY_ROW)
    assert node.traits.has_flat_regions
    assert not node.traits.has_polynomial_growth
    assert find_nonsmooth_points([node], node.placeholders) == [node]
    assert extract_affine_form(node, [SCALAR]) is None
    assert prove_concavity(node, [SCALAR]) is None
    assert invert_expression(node, SCALAR, constant(1)) is None
    assert not is_integer_valued(node, [SCALAR])
    with pytest.raises(NoDerivativeError):
        differentiate(array_ops.sum_rows(node), [SCALAR])
    # Without a lowering rule the graph is not compiled, and NumPy evaluates it.
    assert compile_kernel([node], [], [SCALAR]) is None
    values = draw_values(node, rng)
    assert_array_equal(evaluate_node(node, values), -values[SCALAR])
