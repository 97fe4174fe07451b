"""Time Kalman smoothing of a local linear trend model against statsmodels, and time one filter update.

python benchmarks/chains.py --peers PYTHON

PYTHON is an interpreter that has statsmodels. Each library runs in a new process. Its first run includes any
compilation; imports and data simulation are not timed.
"""

import argparse
import gc
import json
import subprocess
import sys
import time

import numpy as np

STEP_COUNT = 1_000_000
COMPARED_STEP_INDICES = [0, 20_000, -1]
REPEAT_COUNT = 3
WARMUP_UPDATE_COUNT = 20
TIMED_UPDATE_COUNT = 300
STATE_NAMES = ("position", "speed")
MODEL_TEXT = """
    speed[row] ~ Normal(prev(speed, Normal(0, 10)), 0.01)
    position[row] ~ Normal(prev(position, Normal(0, 10)) + prev(speed, Normal(0, 10)), 0.1)
    y ~ Normal(position, 1)
"""


def simulate_observations(step_count):
    rng = np.random.RandomState(13)
    speed = np.cumsum(rng.normal(0, 0.01, step_count))
    position = np.cumsum(speed + rng.normal(0, 0.1, step_count))
    return position + rng.normal(size=step_count)


def make_posteriori_smoother():
    """Return a function from observations to the smoothed means and variances, each of shape (2, step_count)."""
    from posteriori import Model

    def smooth_states(y):
        posterior = Model.parse(MODEL_TEXT).posterior({"y": y})
        means = [posterior[name].mean() for name in STATE_NAMES]
        variances = [posterior[name].var() for name in STATE_NAMES]
        return means, variances

    return smooth_states


def make_statsmodels_smoother(**options):
    """Return the equivalent of `make_posteriori_smoother`, passing `options` to `KalmanSmoother.smooth`."""
    from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

    transition = np.array([[1.0, 1], [0, 1]])
    state_cov = np.diag([0.01, 1e-4])

    def smooth_states(y):
        model = KalmanSmoother(
            1, 2, design=[[1.0, 0]], obs_cov=np.eye(1), transition=transition, selection=np.eye(2), state_cov=state_cov
        )
        model.bind(y)
        model.initialize_known(np.zeros(2), 100 * transition @ transition.T + state_cov)
        result = model.smooth(**options)
        return result.smoothed_state, np.diagonal(result.smoothed_state_cov).T

    return smooth_states


SMOOTHER_FACTORIES = {
    "posteriori": make_posteriori_smoother,
    "statsmodels": make_statsmodels_smoother,
    "statsmodels, states only": lambda: make_statsmodels_smoother(smoother_output=0b11),
}


def time_smoother(name):
    """Print, as JSON, the first and the best time in seconds, and the moments at `COMPARED_STEP_INDICES`."""
    smooth_states = SMOOTHER_FACTORIES[name]()
    y = simulate_observations(STEP_COUNT)
    seconds = []
    for _ in range(REPEAT_COUNT):
        gc.collect()  # Otherwise a run's time would include freeing the previous run's memory.
        start = time.perf_counter()
        moments = smooth_states(y)
        seconds.append(time.perf_counter() - start)
    print(json.dumps([seconds[0], min(seconds), np.array(moments)[..., COMPARED_STEP_INDICES].tolist()]))


def time_in_subprocess(python, name):
    """Run `time_smoother(name)` under the interpreter `python` and return what it prints."""
    process = subprocess.run([python, __file__, "--smoother", name], check=True, stdout=subprocess.PIPE)
    return json.loads(process.stdout)


def time_updates():
    """Print the time of one update and query, after a short series and after a long one."""
    from posteriori import Model

    for row_count in (100, 100_000):
        y = simulate_observations(row_count + WARMUP_UPDATE_COUNT + TIMED_UPDATE_COUNT)
        posterior = Model.parse(MODEL_TEXT).posterior({"y": y[:row_count]})
        for update_index, value in enumerate(y[row_count:]):
            if update_index == WARMUP_UPDATE_COUNT:
                start = time.perf_counter()
            posterior = posterior.update(y=value)
            posterior["position[-1]"].mean()
        milliseconds = 1e3 * (time.perf_counter() - start) / TIMED_UPDATE_COUNT
        print(f"an update and the latest position, after {row_count:,} rows: {milliseconds:.2f} ms")


def compare_smoothers(peer_python):
    first_seconds, best_seconds, (mean, variance) = time_in_subprocess(sys.executable, "posteriori")
    print(
        f"posteriori: {best_seconds:.3f} s for the means and variances of {STEP_COUNT:,} steps "
        f"({first_seconds:.3f} s the first time)"
    )
    if not peer_python:
        return
    for name in list(SMOOTHER_FACTORIES)[1:]:
        peer_first_seconds, peer_best_seconds, (peer_mean, peer_variance) = time_in_subprocess(peer_python, name)
        mean_differences = (mean - np.array(peer_mean)) / np.sqrt(variance)
        sd_differences = np.sqrt(np.divide(peer_variance, variance)) - 1
        print(
            f"{name}: {peer_best_seconds:.3f} s, {peer_best_seconds / best_seconds:.1f}x posteriori's time "
            f"({peer_first_seconds / first_seconds:.1f}x the first time); "
            f"the results differ by {np.abs([mean_differences, sd_differences]).max():.0e} sds"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter that has statsmodels")
    parser.add_argument("--smoother", choices=SMOOTHER_FACTORIES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.smoother:
        time_smoother(arguments.smoother)
    else:
        compare_smoothers(arguments.peers)
        time_updates()


if __name__ == "__main__":
    main()
