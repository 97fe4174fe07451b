"""Time posteriori's first fit and refit of one model, and print one JSON line.

python time_posteriori.py MODEL SIZE [TOLERANCE]
"""

import json
import sys
import time

import numpy as np
from applied_models import MODELS

# Several refits are needed because JIT compilation happens during the first few.
MAX_REFIT_COUNT = 6
REFIT_BUDGET_SECONDS = 1.5


def shuffle_rows(data, rng):
    permutation = rng.permutation(max(np.size(value) for value in data.values()))
    return {name: value[permutation] if np.ndim(value) else value for name, value in data.items()}


def fit_and_summarize(model, applied_model, data, **options):
    """Return the method, the stated error and the [mean, sd] of each reported parameter."""
    posterior = model.posterior(data, **options)
    moments = {name: [float(posterior[name].mean()), float(posterior[name].std())] for name in applied_model.parameters}
    return {"method": posterior.method, "error": posterior.error, "moments": moments}


def time_fits(name, size, tolerance=None):
    """Return the first fit's summary and end time, and the best refit's seconds. The arguments are strings."""
    from posteriori import Model, PosterioriError

    applied_model = MODELS[name]
    text = applied_model.get_text(int(size))
    data = applied_model.simulate_data(int(size))
    tolerance = tolerance and float(tolerance)
    is_time_series = "prev(" in text
    try:
        model = Model.parse(text)
        result = fit_and_summarize(model, applied_model, data, tolerance=tolerance) | {"fitted_at": time.time()}
        refit_seconds = []
        rng = np.random.default_rng(0)
        while len(refit_seconds) < MAX_REFIT_COUNT and sum(refit_seconds) < REFIT_BUDGET_SECONDS:
            refit_data = data if is_time_series else shuffle_rows(data, rng)
            start = time.perf_counter()
            fit_and_summarize(model, applied_model, refit_data, tolerance=tolerance, seed=1 + len(refit_seconds))
            refit_seconds.append(time.perf_counter() - start)
    except PosterioriError as error:
        return {"failure": str(error)}
    return result | {"refit": min(refit_seconds)}


if __name__ == "__main__":
    print(json.dumps(time_fits(*sys.argv[1:])))
