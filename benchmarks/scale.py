"""Measure time and memory on large simulated data: a regression, and hierarchical models against PyMC + nutpie.

    python benchmarks/scale.py [regression] [gaussian] [logistic] [--peers PYTHON]

Each size runs in a separate process. Memory is the increase in peak resident size after the data are simulated (Linux).
PyMC draws 4 chains of 1,000. Its timeout is three times posteriori's time from process start, and at least 30 s.
"""

import argparse
import resource
import subprocess
import sys
import time

import numpy as np

HIERARCHICAL_PRIORS = "mu ~ Normal(0, 5); tau ~ HalfNormal(2); a[group] ~ Normal(mu, tau); b[5] ~ Normal(0, 5); "
MODELS = {
    "regression": "a ~ Normal(0, 10); b[10] ~ Normal(0, 10); sigma ~ HalfNormal(5); y ~ Normal(a + X @ b, sigma)",
    "gaussian": HIERARCHICAL_PRIORS + "sigma ~ HalfNormal(5); y ~ Normal(a[group] + X @ b, sigma)",
    "logistic": HIERARCHICAL_PRIORS + "y ~ Bernoulli(logistic(a[group] + X @ b))",
}
ROW_COUNTS = {
    "regression": (1_000_000, 10_000_000),
    "gaussian": (100_000, 1_000_000),
    "logistic": (100_000, 1_000_000),
}
ROWS_PER_GROUP = 100
NOISE_CHUNK_COUNT = 100
# PyMC's timeout, as a multiple of posteriori's time.
PEER_TIMEOUT_RATIO = 3
MIN_PEER_TIMEOUT_SECONDS = 30


def simulate_data(model_name, row_count):
    """Return the data and the true parameter values."""
    rng = np.random.default_rng(0)
    true_values = {"b": np.linspace(-1, 1, 10 if model_name == "regression" else 5)}
    data = {"X": rng.standard_normal((row_count, len(true_values["b"])))}
    predictor = data["X"] @ true_values["b"]
    if model_name == "regression":
        true_values["a"] = 0.5
        predictor += 0.5
    else:
        group_count = row_count // ROWS_PER_GROUP
        true_values |= {"mu": -0.5, "tau": 0.8}
        data["group"] = rng.integers(group_count, size=row_count)
        predictor += rng.normal(-0.5, 0.8, group_count)[data["group"]]
    if model_name == "logistic":
        return data | {"y": (rng.logistic(size=row_count) < predictor).astype(float)}, true_values
    # The noise is added in place and in chunks, so that peak memory so far is that of the data alone.
    for chunk in np.array_split(predictor, NOISE_CHUNK_COUNT):
        chunk += 1.5 * rng.standard_normal(len(chunk))
    return data | {"y": predictor}, true_values | {"sigma": 1.5}


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def fit_with_posteriori(model_name, row_count):
    """Print the time and memory of one fit, and the largest z-score of a true parameter value."""
    from posteriori import Model

    data, true_values = simulate_data(model_name, row_count)
    initial_megabytes = get_peak_megabytes()
    start = time.perf_counter()
    posterior = Model.parse(MODELS[model_name]).posterior(data)
    max_z_score = max(
        np.max(np.abs(posterior[name].mean() - value) / posterior[name].std()) for name, value in true_values.items()
    )
    seconds = time.perf_counter() - start
    data_megabytes = sum(column.nbytes for column in data.values()) / 1e6
    print(
        f"{model_name}, {row_count:,} rows: {seconds:.2f} s, {get_peak_megabytes() - initial_megabytes:.0f} MB beyond "
        f"{data_megabytes:.0f} MB of data; {posterior.method}, error {posterior.error:.0e}; "
        f"true values within {max_z_score:.1f} sds"
    )


def fit_with_pymc(model_name, row_count):
    import nutpie
    import pymc as pm
    from threadpoolctl import threadpool_limits

    data, _ = simulate_data(model_name, row_count)
    with pm.Model() as model:
        intercepts = pm.Normal("a", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 2), shape=row_count // ROWS_PER_GROUP)
        predictor = intercepts[data["group"]] + pm.math.dot(data["X"], pm.Normal("b", 0, 5, shape=5))
        if model_name == "logistic":
            pm.Bernoulli("y", logit_p=predictor, observed=data["y"])
        else:
            pm.Normal("y", predictor, pm.HalfNormal("sigma", 5), observed=data["y"])
    threadpool_limits(1, "blas")
    nutpie.sample(nutpie.compile_pymc_model(model), chains=4, draws=1000, progress_bar=False, save_warmup=False)


FIT_FUNCTIONS = {"posteriori": fit_with_posteriori, "pymc": fit_with_pymc}


def time_in_subprocess(python, library, model_name, row_count, timeout=None):
    """Return the seconds from start to exit of a process that runs one fit."""
    start = time.perf_counter()
    subprocess.run([python, __file__, model_name, "--worker", library, str(row_count)], check=True, timeout=timeout)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter that has pymc and nutpie")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        library, row_count = arguments.worker
        FIT_FUNCTIONS[library](arguments.models[0], int(row_count))
        return
    for model_name in arguments.models:
        for row_count in ROW_COUNTS[model_name]:
            seconds = time_in_subprocess(sys.executable, "posteriori", model_name, row_count)
        # PyMC runs only the last, largest size.
        if arguments.peers and model_name != "regression":
            timeout = max(PEER_TIMEOUT_RATIO * seconds, MIN_PEER_TIMEOUT_SECONDS)
            try:
                outcome = f"took {time_in_subprocess(arguments.peers, 'pymc', model_name, row_count, timeout):.1f} s"
            except subprocess.TimeoutExpired:
                outcome = f"timed out after {timeout:.0f} s"
            print(f"    from process start {seconds:.1f} s; PyMC + nutpie {outcome}")


if __name__ == "__main__":
    main()
