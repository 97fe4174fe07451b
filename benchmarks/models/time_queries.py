"""Time every query on one model, and measure how the cost of its fit grows with the data size.

    python time_queries.py MODEL small|large

Each query runs on a new fit, with no cache. A JSON line follows each query, so a timeout keeps earlier results.
"""

import csv
import json
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from applied_models import MODELS
from time_posteriori import fit_and_summarize

API_COLUMNS = ["fit", "summary", "quantiles", "hdi", "prob", "predict", "update", "plot", "report"]
CLI_COLUMNS = [
    "infer",
    "infer --ask",
    "infer --predict",
    "infer --plot",
    "infer --report",
    "infer --save",
    "update SAVED",
]
GROWTH_COLUMNS = ["10x time", "10x memory"]
# Rows that are passed to `predict` and `update`.
NEW_ROW_COUNT = 8
MAX_ERROR_CHARACTERS = 300

# More refits give a more stable minimum and a longer run.
MIN_REFIT_COUNT = 2
MAX_REFIT_COUNT = 5
REFIT_BUDGET_SECONDS = 1


def time_query(name, run_query):
    """Print a JSON line that maps `name` to the seconds that `run_query()` takes, or to its error message."""
    from posteriori import PosterioriError

    start = time.perf_counter()
    try:
        run_query()
        result = time.perf_counter() - start
    except PosterioriError as error:
        result = error.cause
    print(json.dumps({name: result}), flush=True)


def write_csv(path, data):
    """Write the columns of `data` to `path`, and return the path as a string."""
    rows = zip(*(np.atleast_1d(column).tolist() for column in data.values()))
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([list(data), *rows])
    return str(path)


def run_cli(*arguments):
    """Run the `posteriori` command, and raise `PosterioriError` with the end of its stderr if it fails."""
    from posteriori import PosterioriError

    process = subprocess.run([sys.executable, "-m", "posteriori", *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        raise PosterioriError(process.stderr.strip()[-MAX_ERROR_CHARACTERS:])


def measure_refit_cost(applied_model, size):
    """Return the seconds and the peak allocated bytes of a refit, as an array of length 2."""
    from posteriori import Model

    model = Model.parse(applied_model.get_text(size))
    data = applied_model.simulate_data(size)
    seconds = []
    while len(seconds) < MIN_REFIT_COUNT or (len(seconds) < MAX_REFIT_COUNT and sum(seconds) < REFIT_BUDGET_SECONDS):
        start = time.perf_counter()
        fit_and_summarize(model, applied_model, data, seed=len(seconds))
        seconds.append(time.perf_counter() - start)
    tracemalloc.start()
    fit_and_summarize(model, applied_model, data)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return np.array([min(seconds), peak_bytes])


def main(name, size_name, output_directory):
    from posteriori import Model

    applied_model = MODELS[name]
    size = applied_model.sizes[size_name]
    model = Model.parse(applied_model.get_text(size))
    data = applied_model.simulate_data(size)
    parameter = applied_model.parameters[0]
    new_rows = {key: column[:NEW_ROW_COUNT] if np.ndim(column) else column for key, column in data.items()}
    random_variable_names = {line.partition("~")[0].strip() for line in model.text.splitlines()}
    new_predictors = {key: column for key, column in new_rows.items() if key not in random_variable_names}

    def summarize_prediction(posterior):
        prediction = posterior.predict(applied_model.outcome, new_predictors)
        return prediction.mean(), prediction.interval()

    time_query("fit", lambda: model.posterior(data))
    condition = f"{parameter} > {model.posterior(data)[parameter].mean():.3g}"
    queries = {
        "summary": lambda posterior: str(posterior.summary()),
        "quantiles": lambda posterior: posterior[parameter].ppf([0.025, 0.5, 0.975]),
        "hdi": lambda posterior: posterior[parameter].hdi(),
        "prob": lambda posterior: posterior.prob(condition),
        "predict": summarize_prediction,
        "update": lambda posterior: posterior.update(new_rows)[parameter].mean(),
        "plot": lambda posterior: posterior.plot(),
        "report": lambda posterior: posterior.report(output_directory / "report.html"),
    }
    for column, run_query in queries.items():
        time_query(column, partial(run_query, model.posterior(data)))

    model_path = output_directory / "a.model"
    model_path.write_text(model.text)
    infer_command = "infer", model_path, write_csv(output_directory / "data.csv", data)
    predictors_path = write_csv(output_directory / "new.csv", new_predictors or {"case": np.arange(NEW_ROW_COUNT)})
    commands = [
        infer_command,
        (*infer_command, "--ask", condition),
        (*infer_command, "--predict", predictors_path),
        (*infer_command, "--plot", output_directory / "plot.png"),
        (*infer_command, "--report", output_directory / "report.html"),
        (*infer_command, "--save", output_directory / "saved", "--keep-rows"),
        ("update", output_directory / "saved", write_csv(output_directory / "more.csv", new_rows)),
    ]
    for column, arguments in zip(CLI_COLUMNS, commands):
        time_query(column, partial(run_cli, *arguments))

    growth_ratios = measure_refit_cost(applied_model, 10 * size) / measure_refit_cost(applied_model, size)
    print(json.dumps(dict(zip(GROWTH_COLUMNS, growth_ratios)) | {"done": True}))


def is_error_message(key, value):
    return key in (*API_COLUMNS, *CLI_COLUMNS, "failure") and isinstance(value, str)


def print_table_row(label, values):
    print(f"| {label} |", " | ".join(f"{value:.3g}" if isinstance(value, float) else "none" for value in values), "|")


def print_tables(records):
    """Print the query times of each model as Markdown. Return True if any query failed or any run is incomplete."""
    for title, columns in (("Python, s", API_COLUMNS), ("Command line, s", CLI_COLUMNS), ("Growth", GROWTH_COLUMNS)):
        print(f"\n| {title} | {' | '.join(columns)} |\n|---|" + "--:|" * len(columns))
        rows = [[record.get(column) for column in columns] for record in records]
        for record, row in zip(records, rows):
            print_table_row(f"{record['model']}, {record['size']}", row)
        numeric_columns = [[value for value in column if isinstance(value, float)] for column in zip(*rows)]
        print_table_row("Median", [median(column or [np.nan]) for column in numeric_columns])
    failures = [
        f"{record['model']}, {key}: {value}"
        for record in records
        for key, value in record.items()
        if is_error_message(key, value)
    ]
    print("", *failures, sep="\n")
    return bool(failures) or not all("done" in record for record in records)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(*sys.argv[1:], Path(temporary_directory))
