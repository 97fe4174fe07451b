"""Tests of each compiled elementwise operation: edge cases against NumPy, and accuracy in ulp against mpmath."""

import itertools
import sys

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from posteriori.compiler.codegen import compile_kernel, jit
from posteriori.compiler.codegen.lowering_rules import ELEMENTWISE_RULES
from posteriori.compiler.graph import special  # noqa: F401  (registers its operations)
from posteriori.compiler.graph.node import OPERATIONS, make_node, make_placeholder

ARGUMENTS = [make_placeholder(name) for name in "abc"]
BINARY_OPERATION_NAMES = (
    "add sub mul div multiply_no_nan power logaddexp minimum maximum less less_equal equal log_rising log_near_one"
)
ARITY = dict.fromkeys(ELEMENTWISE_RULES, 1) | dict.fromkeys(BINARY_OPERATION_NAMES.split(), 2) | {"where": 3}
TINY, HUGE = sys.float_info.min, sys.float_info.max
MAGNITUDES = [
    0.0,
    5e-324,
    1e-310,
    TINY,
    1e-17,
    0.5,
    1 - 2**-53,
    1,
    2,
    3.25,
    40,
    709.7,
    709.8,
    745,
    746,
    1e17,
    1e300,
    HUGE,
]
EDGE_VALUES = np.array([np.nan, np.inf, -np.inf, *MAGNITUDES, *np.negative(MAGNITUDES)])
HOST = jit.detect_host_processor()
PROCESSORS = {"host": (HOST, None), "baseline": (HOST._replace(name="generic", features=""), 2)}
if "+avx512f" in HOST.features:
    PROCESSORS["AVX2"] = (HOST._replace(name="x86-64-v3", features=""), None)


@pytest.fixture(scope="module", params=PROCESSORS)
def evaluate_native(request):
    """Return a function that applies a named operation with a kernel compiled for one of `PROCESSORS`."""
    processor, lane_count = PROCESSORS[request.param]
    outputs = [make_node(name, tuple(ARGUMENTS[:arity]), None, ()) for name, arity in ARITY.items()]
    kernel = compile_kernel(outputs, [], ARGUMENTS, lane_count or processor.lane_count)

    def apply_operation(name, *arguments):
        values = [np.reshape(arg, (1, -1, 1)) for arg in (*arguments, 1.0, 1.0)[:3]]
        return kernel([], values)[list(ARITY).index(name)].ravel()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "detect_host_processor", lambda: processor)
        apply_operation("exp", 0.0)  # The first call compiles the kernel, so it must happen under the patch.
    return apply_operation


# Maps an operation to the absolute error of its NumPy evaluator, which comparisons with NumPy must tolerate.
NUMPY_ABSOLUTE_ERRORS = {
    "logistic": TINY,  # NumPy's result is zero where exp(-x) overflows.
    "lgamma": 1e-15,  # The error near the roots of lgamma, x = 1 and x = 2.
    "log_rising": 4 * np.spacing(745.0),  # 4 ulp of the two subtracted lgamma terms, which reach 745 near zero.
}


@pytest.mark.parametrize("name", ARITY)
def test_edge_values_match_numpy(evaluate_native, name):
    arguments = np.array(list(itertools.product(EDGE_VALUES, repeat=ARITY[name]))).T.copy()
    if name == "log_rising":
        arguments = arguments[:, ~(arguments[0] < 0)]  # The operation is undefined for a negative base.
    numpy_function = OPERATIONS[name].evaluate
    with np.errstate(all="ignore"):  # The vectorized lgamma overflows at negative subnormals.
        expected = (
            [numpy_function(*point) for point in arguments.T]
            if name in ("lgamma", "log_rising")
            else numpy_function(*arguments)
        )
    assert_allclose(
        evaluate_native(name, *arguments), expected, rtol=1e-13, atol=NUMPY_ABSOLUTE_ERRORS.get(name, 5e-324)
    )


@pytest.mark.parametrize("name", ["expm1", "log1p", "tanh", "sqrt", "neg", "floor"])
def test_sign_of_zero_matches_numpy(evaluate_native, name):
    zeros = np.array([0.0, -0.0])
    assert_array_equal(np.signbit(evaluate_native(name, zeros)), np.signbit(OPERATIONS[name].evaluate(zeros)))


RNG = np.random.default_rng(0)


def draw_uniform(low, high):
    return RNG.uniform(low, high, 150)


def draw_powers_of_ten(min_exponent, max_exponent):
    return 10 ** draw_uniform(min_exponent, max_exponent)


def draw_near(center):
    return center + draw_powers_of_ten(-15, -1) * RNG.choice([-1, 1], 150)


def compute_exact_log_ndtr(x):
    return mpmath.log1p(-mpmath.ncdf(-x)) if x > 0 else mpmath.log(mpmath.ncdf(x))


ACCURACY_CASES = [  # operation name, mpmath reference, arguments, maximum error in ulp
    ("exp", mpmath.exp, [draw_uniform(-745, 709.7), draw_uniform(-745, -705), draw_uniform(-2, 2), draw_near(0)], 2),
    ("expm1", mpmath.expm1, [draw_uniform(-50, 709.7), draw_uniform(-2, 2), draw_near(0)], 3),
    ("log", mpmath.log, [draw_powers_of_ten(-323, 308), draw_uniform(0, 3), draw_near(1)], 2),
    (
        "log1p",
        mpmath.log1p,
        [
            draw_powers_of_ten(-323, 308),
            draw_uniform(-1, 3),
            draw_near(0),
            draw_powers_of_ten(-16, 0) - 1,
            draw_powers_of_ten(14, 21),
        ],
        3,
    ),
    ("softplus", lambda x: mpmath.log1p(mpmath.exp(x)), [draw_uniform(-745, 745), draw_uniform(-5, 5)], 3),
    (
        "logistic",
        lambda x: 1 / (1 + mpmath.exp(-x)),
        [draw_uniform(-745, 50), draw_uniform(-745, -705), draw_uniform(-5, 5)],
        3,
    ),
    ("tanh", mpmath.tanh, [draw_uniform(-20, 20), draw_uniform(-1, 1), draw_near(0)], 4),
    (
        "lgamma",
        mpmath.loggamma,
        [draw_powers_of_ten(-323, 305), draw_uniform(0, 12), draw_uniform(0, 3), draw_near(1), draw_near(2)],
        8,
    ),
    (
        "digamma",
        mpmath.digamma,
        [draw_powers_of_ten(-300, 308), draw_uniform(0, 12), draw_uniform(0, 3), draw_near(1.4616321449683622)],
        8,
    ),
    ("trigamma", lambda x: mpmath.psi(1, x), [draw_powers_of_ten(-100, 100), draw_uniform(0, 12)], 8),
    ("log_ndtr", compute_exact_log_ndtr, [-draw_powers_of_ten(0, 6), draw_uniform(-40, 1)], 8),
]


@pytest.mark.parametrize(
    ("name", "reference", "samples", "max_ulp"), ACCURACY_CASES, ids=[row[0] for row in ACCURACY_CASES]
)
def test_error_in_ulp_is_within_the_limit(evaluate_native, name, reference, samples, max_ulp):
    x = np.concatenate(samples)
    with mpmath.workdps(40):
        expected = np.array([float(reference(mpmath.mpf(point))) for point in x])
    assert np.max(np.abs(evaluate_native(name, x) - expected) / np.spacing(np.abs(expected))) <= max_ulp


def test_log_rising_is_accurate_for_a_huge_base(evaluate_native):
    a = np.concatenate([draw_powers_of_ten(1, 300), draw_powers_of_ten(1, 4)])
    k = np.concatenate([draw_powers_of_ten(-10, 6), draw_powers_of_ten(-3, 6)])
    with mpmath.workdps(350):
        expected = [float(mpmath.loggamma(mpmath.mpf(x) + y) - mpmath.loggamma(x)) for x, y in zip(a, k)]
    assert_allclose(evaluate_native("log_rising", a, k), expected, rtol=1e-14)


def test_power_is_accurate_and_exact_for_small_integers(evaluate_native):
    a = np.concatenate([draw_powers_of_ten(-30, 30), draw_near(1), draw_uniform(-9, 9)])
    b = np.concatenate([draw_uniform(-9, 9), draw_uniform(-1e3, 1e3), np.round(draw_uniform(-9, 9))])
    with mpmath.workdps(40):
        expected = [float(mpmath.mpf(x) ** y) for x, y in zip(a, b)]
    assert_allclose(evaluate_native("power", a, b), expected, rtol=1e-13)
    assert_array_equal(evaluate_native("power", np.arange(-20.0, 21), np.full(41, 3.0)), np.arange(-20, 21) ** 3)


def test_log_ndtr_is_accurate_in_the_upper_tail(evaluate_native):
    x = draw_uniform(0, 37)
    with mpmath.workdps(40):
        expected = [float(compute_exact_log_ndtr(mpmath.mpf(point))) for point in x]
    assert_allclose(evaluate_native("log_ndtr", x), expected, rtol=2e-13)
