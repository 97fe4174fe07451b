"""Time posteriori on one workload, in the same way as the peer scripts, and print one JSON line.

cold_s   Seconds from process start to the first means and sds.
warm_s   Seconds for the fastest of several later fits of the parsed model, each on shuffled rows.
"""

import argparse
import json
import time

import harness
import numpy as np
from workloads import WORKLOADS


def shuffle_rows(data, rng):
    row_count = max((len(value) for value in data.values() if np.ndim(value)), default=0)
    permutation = rng.permutation(row_count)
    return {name: value[permutation] if np.ndim(value) else value for name, value in data.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--tolerance", type=float)
    parser.add_argument("--refits", type=int, default=3)
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.workload]
    options = {"tolerance": arguments.tolerance} if arguments.tolerance else {}

    from posteriori import Model

    model = Model.parse(workload.model_text)
    data = workload.make_data()

    def fit_and_summarize(data):
        posterior = model.posterior(data, **options)
        marginals = {name: posterior[name] for name in workload.parameters}
        return {
            "method": str(posterior.method),
            "error": float(posterior.error),
            "mean": {name: float(marginal.mean()) for name, marginal in marginals.items()},
            "sd": {name: float(marginal.std()) for name, marginal in marginals.items()},
        }

    summary = fit_and_summarize(data)
    cold_seconds = harness.get_process_age_seconds()
    warm_seconds = []
    rng = np.random.default_rng(0)
    for _ in range(arguments.refits):
        shuffled_data = shuffle_rows(data, rng)
        start = time.perf_counter()
        fit_and_summarize(shuffled_data)
        warm_seconds.append(time.perf_counter() - start)
    print(json.dumps({"workload": arguments.workload, "cold_s": cold_seconds, "warm_s": min(warm_seconds)} | summary))


if __name__ == "__main__":
    main()
