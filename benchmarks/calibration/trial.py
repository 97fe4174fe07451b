"""Run one trial: fit a generated model, compare it with a reference and a second engine, and compute SBC ranks.

SBC is simulation-based calibration: if the posterior is correct, its cdf at the true parameter value is uniform.
"""

import signal
import time
from contextlib import contextmanager

import numpy as np

from posteriori import Model, PosterioriError

from .generators import generate_case
from .metrics import MAX_REFERENCE_ERROR_RATIO, SAMPLING_METHODS
from .reference import Reference, compute_reference

# Timeout of one fit together with its queries.
TIMEOUT_SECONDS = 120
# Sample size of a reference run relative to the fit's; keeps its error within MAX_REFERENCE_ERROR_RATIO.
LONG_RUN_SAMPLE_RATIO = 20
# Tolerance of the reference relative to the fit's stated error; below MAX_REFERENCE_ERROR_RATIO.
REFERENCE_TOLERANCE_RATIO = 0.25
# Variables per model that get SBC ranks; trades test power for run time.
MAX_RANKED_VARIABLE_COUNT = 4
CONSTANT_SD_RTOL = 1e-13  # An sd below this fraction of the mean is rounding error.


class StageTimer:
    """The CPU seconds of consecutive stages, by stage name."""

    def __init__(self):
        self.seconds = {}
        self._stage_start = time.process_time()

    def end_stage(self, name):
        now = time.process_time()
        self.seconds[name] = round(now - self._stage_start, 3)
        self._stage_start = now


@contextmanager
def _enforce_timeout():
    """Raise `PosterioriError` after `TIMEOUT_SECONDS`. Unlike `time_limit=`, this also bounds the queries."""

    def raise_timeout(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, raise_timeout)
    signal.alarm(TIMEOUT_SECONDS)
    try:
        yield
    except TimeoutError:
        raise PosterioriError(f"timed out after {TIMEOUT_SECONDS} s") from None
    finally:
        signal.alarm(0)


def _query_all_elements(posterior, simulated, query):
    """Return `query(marginal)` for every element of every latent variable, with group levels in ascending order."""
    results = []
    for name in simulated.true_values:
        labels = posterior[name].labels
        values = np.asarray(query(posterior[name]), float)
        results.append((values[np.argsort(labels)] if labels else values).ravel())
    return np.concatenate(results)


def compute_moments(posterior, simulated):
    """Return the posterior means and sds, each of shape (element_count,)."""
    means = _query_all_elements(posterior, simulated, lambda marginal: marginal.mean())
    sds = _query_all_elements(posterior, simulated, lambda marginal: marginal.std())
    return means, sds


def _compute_standardized_errors(moments, expected_means, expected_sds):
    """Return the absolute errors of the means and sds, in expected sds, with shape (2, element_count).

    The error of a constant element, such as the diagonal of a correlation matrix, is NaN.
    """
    expected = expected_means, expected_sds
    errors = np.where(np.equal(moments, expected), 0.0, np.abs(np.subtract(moments, expected)) / expected_sds)
    is_variable = expected_sds > CONSTANT_SD_RTOL * np.abs(expected_means)
    return np.where(is_variable, np.nan_to_num(errors, nan=np.inf, posinf=np.inf), np.nan)


def _compute_sbc_ranks(posterior, simulated):
    """Return the posterior cdf at the true values of a few random variables, with ties broken at random."""
    rng = simulated.rng
    all_ranks = []
    for name in rng.permutation(list(simulated.true_values))[:MAX_RANKED_VARIABLE_COUNT].tolist():
        marginal = posterior[name]
        true_value = simulated.true_values[name]
        if marginal.labels:
            true_value = true_value[np.array(marginal.labels, int)]
        ranks = marginal.cdf(true_value)
        if marginal.is_discrete:
            ranks = ranks - rng.random() * marginal.pmf(true_value)
        ranks = np.ravel(ranks)
        if name == "R":
            ranks = ranks[1:2]  # A 2x2 correlation matrix has one free element.
        all_ranks += rng.permutation(ranks).tolist()
    return all_ranks


def _compute_long_run_reference(model, simulated, posterior, forced_method, seed):
    """Refit with another seed and a smaller tolerance. Monte Carlo error is proportional to 1 / sqrt(sample size)."""
    tolerance = posterior.error / np.sqrt(LONG_RUN_SAMPLE_RATIO)
    with _enforce_timeout():
        long_run = model.posterior(simulated.data, method=forced_method, tolerance=tolerance, seed=seed + 1)
        return Reference(*compute_moments(long_run, simulated), long_run.error)


def _compare_with_reference(model, simulated, posterior, moments, forced_method, seed):
    """Return the record fields that describe the reference and the errors of `moments` against it."""
    fields = {}
    try:
        reference = compute_reference(simulated, REFERENCE_TOLERANCE_RATIO * posterior.error)
        if reference is None or (
            posterior.method in SAMPLING_METHODS and not reference.error <= MAX_REFERENCE_ERROR_RATIO * posterior.error
        ):
            fields["reference"] = "longer run"
            reference = _compute_long_run_reference(model, simulated, posterior, forced_method, seed)
        else:
            fields["reference"] = "quadrature" if reference.error else "closed form"
        fields["errors"] = _compute_standardized_errors(moments, reference.mean, reference.sd).tolist()
        fields["reference_error"] = reference.error
    except PosterioriError as error:
        fields["reference"] = None
        fields["reference_failure"] = str(error)
    # Without a Cauchy distribution, a non-finite moment counts as wrong, since a longer run would reproduce the error.
    if "Cauchy" not in simulated.text and not np.isfinite(moments).all():
        fields["errors"] = np.where(np.isfinite(moments), 0.0, np.inf).tolist()
        fields["reference_error"] = 0.0
    return fields


def _cross_check_moments(model, simulated, posterior, moments, seed):
    """Refit with a different sampler, and return the differences in units of the combined stated error."""
    if posterior.method in SAMPLING_METHODS:
        method = "importance" if posterior.method == "nuts" else "nuts"
    else:
        method = "importance" if seed % 3 else "nuts"
    try:
        with _enforce_timeout():
            second_posterior = model.posterior(simulated.data, method=method, seed=seed + 2)
            errors = _compute_standardized_errors(compute_moments(second_posterior, simulated), *moments)
            differences = errors / np.hypot(posterior.error, second_posterior.error)
    except PosterioriError as error:
        return {"method": method, "failure": str(error)}
    return {"method": second_posterior.method, "differences": differences.tolist()}


def run_trial(seed, cross_check=True):
    """Generate and fit the model of `seed`, and return a JSON-serializable record.

    Every record has "seed", "generator", "forced_method", "scale", "names" (one per latent element) and "seconds" (by
    stage). If the fit, a moment or a rank raises `PosterioriError`, it also has the message as "failure". Otherwise:

    method, stated_error   What the library reported.
    ranks                  The SBC ranks, between 0 and 1.
    reference              The kind of reference, or None if there is none.
    errors                 The actual errors of the means and of the sds, in posterior sds.
    reference_error        The error of the reference, in the same units.
    nonfinite_sd_indices   The elements whose sd is not finite.
    cross_check            The comparison with a second engine, if `cross_check` is true.
    """
    generator_name, forced_method, simulated = generate_case(seed)
    timer = StageTimer()
    record = {
        "seed": seed,
        "generator": generator_name,
        "forced_method": forced_method,
        "scale": simulated.scale,
        "names": [name for name, value in simulated.true_values.items() for _ in range(value.size)],
        "seconds": timer.seconds,
    }
    model = Model.parse(simulated.text)
    try:
        with _enforce_timeout():
            posterior = model.posterior(simulated.data, method=forced_method, seed=seed)
            timer.end_stage("fit")
            moments = compute_moments(posterior, simulated)
            timer.end_stage("moments")
            record |= {
                "method": posterior.method,
                "stated_error": posterior.error,
                "ranks": _compute_sbc_ranks(posterior, simulated),
            }
        timer.end_stage("ranks")
    except PosterioriError as error:
        timer.end_stage("failure")
        return record | {"failure": str(error)}
    with np.errstate(all="ignore"):
        record |= _compare_with_reference(model, simulated, posterior, moments, forced_method, seed)
        _, sds = moments
        record["nonfinite_sd_indices"] = np.flatnonzero(~np.isfinite(sds)).tolist()
        timer.end_stage("reference")
        if cross_check:
            record["cross_check"] = _cross_check_moments(model, simulated, posterior, moments, seed)
            timer.end_stage("cross_check")
    return record
