"""Tests of fits under threads, after a fork, on a read-only file system and in large numbers, and of arbitrary text."""

import gc
import multiprocessing
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info

from posteriori import Model, PosterioriError

MODELS = [
    Model.parse("a ~ Gamma(2, 1); k ~ Poisson(a)"),
    Model.parse("a ~ Normal(0, 1); s ~ HalfNormal(1); x ~ Cauchy(a, s)"),
    Model.parse("a ~ Normal(0, 1); b[3] ~ Normal(0, 1); k ~ Poisson(exp(a + b @ [x, x^2, sin(9 * x)]))"),
    Model.parse("a ~ HalfNormal(1); b[g] ~ Normal(0, a); k ~ Poisson(exp(b[g]))"),
]


def run_fit(job_index):
    """Fit one model and return the mean, sd and error of `a`.

    The row count and level count differ for each job, so that threads build different plans concurrently.
    """
    rng = np.random.default_rng(job_index)
    row_count = 200 + 150 * job_index
    data = {
        "x": rng.uniform(-1, 1, row_count),
        "k": rng.poisson(1.2, row_count),
        "g": np.arange(row_count) % (17 + job_index),
    }
    posterior = MODELS[job_index % len(MODELS)].posterior(data)
    return posterior["a"].mean(), posterior["a"].std(), posterior.error


def assert_fits_agree(actual, expected):
    """Assert that two sequences of `run_fit` results agree within their errors.

    Native code replaces NumPy once enough work has accumulated, so a sampler's draws may differ between runs.
    """
    for (*moments, _), (mean, sd, error) in zip(actual, expected, strict=True):
        assert_allclose(moments, [mean, sd], rtol=0, atol=3 * error * sd)


def test_threads_that_share_models_agree_with_one_thread():
    blas_thread_count = threadpool_info()[0]["num_threads"]
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(8) as pool:
            actual = list(pool.map(run_fit, range(8)))
    finally:
        sys.setswitchinterval(switch_interval)
    assert_fits_agree(actual, map(run_fit, range(8)))
    assert threadpool_info()[0]["num_threads"] == blas_thread_count


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forked_child_fits_after_its_parent_has_used_threads_and_native_code():
    expected = [run_fit(job_index) for job_index in range(4)]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_fits_agree(pool.map_async(run_fit, range(4)).get(timeout=300), expected)


def test_sampling_needs_no_writable_directory(tmp_path):
    """File permissions do not restrict root, so an audit hook makes every write from Python fail."""
    script = """
        import os, sys

        def reject_writes(event, arguments):
            writes = event == "open" and isinstance(arguments[2], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if writes or event in ("os.mkdir", "tempfile.mkstemp"):
                raise PermissionError(13, "Read-only file system")

        sys.addaudithook(reject_writes)
        from posteriori import Model

        post = Model.parse("a ~ Gamma(2, 1); k ~ Poisson(a)").posterior(k=4, method="nuts")
        print(post["a"].mean())
    """
    command = [sys.executable, "-B", "-c", textwrap.dedent(script)]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert not process.stderr
    assert float(process.stdout) == pytest.approx(3, abs=0.15)


def count_objects_after_fits(model_indices):
    """Fit a different model for each index, and return the number of live objects."""
    templates = "a ~ Gamma({}, 1); k ~ Poisson(a)", "a ~ Normal(0, {}); k ~ Cauchy(a, 1)"
    for model_index in model_indices:
        Model.parse(templates[model_index % 2].format(1 + model_index / 1e4)).posterior(k=[3, 1])["a"].std()
    gc.collect()
    gc.collect()  # The second pass frees the graph nodes whose keys the first pass released.
    return len(gc.get_objects())


def test_fitting_different_models_does_not_leak_objects():
    baseline_count = count_objects_after_fits(range(600))  # These fits fill the bounded caches.
    assert count_objects_after_fits(range(600, 700)) < baseline_count + 100


TOKENS = st.sampled_from([*'ab~=()[]{},:;|+-*/^@<\n"`#', "Normal(", "prev(", "require ", " not ", "1", "1e999", "row"])


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(TOKENS | st.characters(), max_size=12).map("".join))
def test_any_text_parses_or_raises_a_posteriori_error(text):
    try:
        assert Model.parse(f"a ~ Normal(0, 1)\nb = {text}").text.endswith(text)
    except PosterioriError as error:
        assert error.cause
