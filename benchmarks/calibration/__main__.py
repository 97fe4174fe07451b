"""Run the error-coverage and simulation-based calibration benchmark, and print the tables of docs/calibration.md.

python -m benchmarks.calibration [FIRST STOP] [--records FILE]
python -m benchmarks.calibration --show SEED
"""

import argparse
import json
import sys
from pathlib import Path

from .generators import generate_case
from .metrics import find_missed_goals, format_report
from .trial import run_trial

# Only this many models are cross-checked, because an engine that is forced on an unsuitable model can take a minute.
CROSS_CHECKED_MODEL_COUNT = 240


def run_trials(seeds, records_path):
    """Return a record for each seed, reusing those in `records_path` and appending new ones to it."""
    lines = records_path.read_text().splitlines() if records_path and records_path.exists() else []
    records_by_seed = {record["seed"]: record for record in map(json.loads, lines)}
    for index, seed in enumerate(seeds):
        if seed in records_by_seed:
            continue
        print(f"seed {seed}", end="\r", file=sys.stderr)
        records_by_seed[seed] = run_trial(seed, cross_check=index < CROSS_CHECKED_MODEL_COUNT)
        if records_path:
            with records_path.open("a") as file:
                print(json.dumps(records_by_seed[seed]), file=file)
    return [records_by_seed[seed] for seed in seeds]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int, nargs="?", default=144_000)
    parser.add_argument("stop", type=int, nargs="?", default=144_600)
    parser.add_argument("--records", type=Path, help="append each trial to this file, and skip the seeds already in it")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one model and the record of its trial")
    arguments = parser.parse_args()
    if arguments.show is not None:
        print(generate_case(arguments.show).model.text, run_trial(arguments.show), sep="\n\n")
        return 0
    if arguments.stop <= arguments.first:
        parser.error(f"STOP ({arguments.stop}) must be greater than FIRST ({arguments.first})")
    records = run_trials(range(arguments.first, arguments.stop), arguments.records)
    missed_goals = find_missed_goals(records)
    print(*format_report(records), *(f"MISSED: {goal}" for goal in missed_goals), sep="\n")
    return bool(missed_goals)


sys.exit(main())
