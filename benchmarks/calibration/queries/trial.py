"""Run one trial: generate a problem, fit several equivalent forms, and record each query and its reference value."""

import signal
import time
from functools import partial

import numpy as np

from posteriori import Model, PosterioriError

from . import large_models, small_models
from .problem import choose_option
from .selection import REFERENCE_RTOL, select_queries

GENERATORS = (
    small_models.generate_location,
    small_models.generate_location_scale,
    small_models.generate_glm,
    small_models.generate_ordered_rates,
    small_models.generate_dice,
    small_models.generate_improper,
    large_models.generate_variants,
    large_models.generate_normal_hierarchy,
    large_models.generate_linear_regression,
    large_models.generate_group_effects,
)
# The orders of the two quadrature rules whose difference bounds the error of a reference value.
COARSE_ORDER, FINE_ORDER = 12, 18
# The base-10 exponents of the units of an alternative spelling (see `Spelling`).
UNIT_EXPONENTS = (-9, -6, -3, 0, 0, 3, 6, 9, 12, 15)
# The CPU time after which a fit or a query is recorded as timed out. Unlike elapsed time, it is independent of load.
TIMEOUT_SECONDS = 30


class CallTimeout(BaseException):
    """Interrupts a call. It is not an `Exception`, so that no fallback inside the library catches it."""


def _call_with_timeout(function):
    """Return the result of `function` and None, or None and the description of its failure."""

    def raise_timeout(*_):
        raise CallTimeout

    previous_handler = signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, TIMEOUT_SECONDS)
    try:
        return function(), None
    except CallTimeout:
        return None, {"status": "timeout", "message": f"exceeded {TIMEOUT_SECONDS} s of CPU time"}
    except Exception as error:
        status = "refused" if isinstance(error, PosterioriError) else "crashed"
        return None, {"status": status, "message": f"{type(error).__name__}: {' '.join(str(error).split())}"}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous_handler)


def generate_problem(seed, spelling_count):
    """Return the generator's name, the problem, and the variant and the unit of each spelling to fit."""
    generator = GENERATORS[seed % len(GENERATORS)]
    rng = np.random.default_rng([seed, 0])
    problem = generator(rng)
    variants = rng.permutation(problem.variants[1:] or problem.variants).tolist()
    alternative_spellings = [
        (variants[index % len(variants)], 10.0 ** choose_option(rng, *UNIT_EXPONENTS))
        for index in range(spelling_count - 1)
    ]
    return generator.__name__.removeprefix("generate_"), problem, [(problem.variants[0], 1.0), *alternative_spellings]


def compute_expected_values(seed, problem):
    """Return the queries of a proper problem, and the record of each with its reference value."""
    with np.errstate(all="ignore"):
        coarse_reference, fine_reference = (
            problem.compute_reference(COARSE_ORDER),
            problem.compute_reference(FINE_ORDER),
        )
        queries = select_queries(np.random.default_rng([seed, 1]), problem, fine_reference)
        records = []
        for query in queries:
            expected = float(query.compute_expected(fine_reference))
            error = abs(query.compute_expected(coarse_reference) - expected) + REFERENCE_RTOL * abs(expected)
            error = float(np.nan_to_num(error + query.reference_atol, nan=np.inf))
            records.append({"kind": query.kind, "query": query.description, "expected": expected, "error": error})
    return queries, records


def _fit_spelling(spelling, queries, seed):
    """Return the record of one fit. Without `queries`, the posterior is improper and only one median is queried."""

    def fit_posterior():
        posterior = Model.parse(spelling.text).posterior(spelling.data, counts=spelling.counts, seed=seed)
        if not queries:
            posterior[spelling.expressions["m"]].median()
        return posterior

    posterior, failure = _call_with_timeout(fit_posterior)
    if failure:
        return {"failure": failure}
    results = []
    for query in queries:
        start = time.process_time()
        result, failure = _call_with_timeout(partial(query.evaluate, posterior, spelling))
        fields = {"failure": failure} if failure else dict(zip(("value", "error"), result))
        results.append(fields | {"seconds": round(time.process_time() - start, 3)})
    return {"method": posterior.method, "results": results}


def run_trial(seed, spelling_count=2):
    """Return the JSON-serializable record of the problem of `seed`.

    "queries" has the "kind", the description as "query", the "expected" value and the "error" of that reference value.
    Each of "fits" has a "variant" and a "unit", and either a "failure" or a "method" and "results". The results
    parallel the queries, and each has either a "failure" or a "value" and its stated "error".
    """
    start = time.process_time()
    generator_name, problem, spellings = generate_problem(seed, spelling_count)
    is_proper = problem.compute_reference is not None
    queries, query_records = compute_expected_values(seed, problem) if is_proper else ([], [])
    reference_seconds = time.process_time() - start
    fits = [
        {"variant": variant, "unit": unit} | _fit_spelling(problem.build_spelling(variant, unit), queries, seed)
        for variant, unit in spellings
    ]
    return {
        "seed": seed,
        "generator": generator_name,
        "stress": problem.stress,
        "latent_count": problem.latent_count,
        "is_proper": is_proper,
        "queries": query_records,
        "fits": fits,
        "reference_seconds": round(reference_seconds, 3),
        "seconds": round(time.process_time() - start, 3),
    }
