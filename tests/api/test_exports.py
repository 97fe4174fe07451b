"""The package's exports, and the facade type of every result that a public call returns. All data are simulated."""

import copy
import pickle
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest

import posteriori
from posteriori import InferenceError, Model, PosterioriError

NORMAL = Model.parse("m ~ Normal(0, 2); y ~ Normal(m, 1)")
SCALE_ONLY = Model.parse("s ~ HalfNormal(2); y ~ Normal(0, s)")
MEAN_AND_SCALE = Model.parse("m ~ Normal(0, 2); s ~ HalfNormal(2); y ~ Normal(m, s)")
BINARY = Model.parse("h ~ Bernoulli(0.5); y ~ Normal(h, 1)")
DATA = {"y": [0.3, 1.2, -0.4, 0.9, 1.6, 0.1]}
GROUPED_DATA = DATA | {"g": ["a", "b"] * 3}


def fit_posterior():
    return NORMAL.posterior(DATA)


def fit_groups():
    return NORMAL.posterior(GROUPED_DATA, by="g")


def derive_estimators():
    return NORMAL.estimator("m", "y", ["lms", "linear"])


def run_likelihood_ratio_test():
    return posteriori.likelihood_ratio_test(SCALE_ONLY, MEAN_AND_SCALE, DATA)


def screen_amounts():
    amounts = np.append(np.arange(1.0, 499) ** 2, [77.0, 77.0])
    return posteriori.benford({"amount": amounts, "g": ["a", "b"] * 250}, "amount", by="g")


# Each case pairs an exported facade class with a call that returns an instance of that class.
FACADE_CASES = {
    "posterior": ("Posterior", fit_posterior),
    "conditioned": ("Posterior", lambda: fit_posterior().given("m > 0")),
    "updated": ("Posterior", lambda: fit_posterior().update(y=1.0).update(y=2.0)),
    "one group": ("Posterior", lambda: fit_groups().group("a")),
    "benford posterior": ("Posterior", lambda: screen_amounts().posterior),
    "marginal": ("Marginal", lambda: fit_posterior()["m"]),
    "prediction": ("Marginal", lambda: fit_posterior().predict("y")),
    "groups": ("Groups", fit_groups),
    "updated groups": ("Groups", lambda: fit_groups().update(y=1.0, g="c")),
    "group marginal": ("GroupMarginal", lambda: fit_groups()["m"]),
    "group prediction": ("GroupMarginal", lambda: fit_groups().predict("y")),
    "decision": ("Decision", lambda: fit_posterior().decide({"act": "-m", "wait": 0})),
    "estimator": ("Estimator", lambda: NORMAL.estimator("m", "y")),
    "resized estimator": ("Estimator", lambda: NORMAL.estimator("m", "y").replace_row_count(3)),
    "estimators": ("Estimators", derive_estimators),
    "estimator by rule": ("Estimator", lambda: derive_estimators()["linear"]),
    "unpickled member": ("Estimator", lambda: pickle.loads(pickle.dumps(derive_estimators()))[0]),
    "test": ("HypothesisTest", lambda: BINARY.test("h", "y")),
    "resized test": ("HypothesisTest", lambda: BINARY.test("h", "y", false_alarm=0.1).replace_row_count(3)),
    "mle": ("MaximumLikelihood", lambda: NORMAL.mle(DATA)),
    "comparison": ("Comparison", lambda: posteriori.compare({"mean": NORMAL, "scale": SCALE_ONLY}, DATA)),
    "likelihood ratio": ("LikelihoodRatio", run_likelihood_ratio_test),
    "nested mle": ("MaximumLikelihood", lambda: run_likelihood_ratio_test().small),
    "predictive check": ("PredictiveCheck", lambda: fit_posterior().check()),
    "leave-one-out": ("LeaveOneOut", lambda: fit_posterior().loo()),
    "prior sensitivity": ("PriorSensitivity", lambda: fit_posterior().prior_sensitivity()),
    "screening": ("Screening", screen_amounts),
    "screened group": ("Screening", lambda: screen_amounts().group("a")),
}
VALUE_CASES = {
    "DataReport": lambda: fit_posterior().data_report,
    "DecisionRegion": lambda: BINARY.test("h", "y").regions[0],
    "DeviationPosterior": lambda: screen_amounts().departure,
    "ExcessRecords": lambda: screen_amounts().excess_records,
    "LooDifference": lambda: fit_posterior().loo() - fit_posterior().loo(),
    "NamedResults": lambda: fit_posterior().decide({"act": "-m", "wait": 0}).expected_loss,
    "PredictiveStatistic": lambda: fit_posterior().check()["mean"],
    "PriorInfluence": lambda: fit_posterior().prior_sensitivity()["m"],
    "RankedGroup": lambda: screen_amounts().ranking[0],
    "RepeatedAmount": lambda: screen_amounts().repeated(7)[0],
    "RocCurve": lambda: BINARY.test("h", "y").roc(),
    "ValueWithError": lambda: NORMAL.estimator("m", "y").mse(),
    "VarianceDecomposition": lambda: NORMAL.estimator("m", "y").split,
}


def list_imported_modules(program):
    """Run `program` in a new interpreter and return the names in its `sys.modules`."""
    command = [sys.executable, "-c", f"import sys, posteriori; {program}; print(*sys.modules)"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.parametrize("name", posteriori.__all__)
def test_every_export_resolves(name):
    assert callable(getattr(posteriori, name))
    assert name in dir(posteriori)


def test_an_unknown_name_raises_attribute_error():
    assert not hasattr(posteriori, "Posteriors")


def test_version_matches_the_installed_distribution():
    assert posteriori.__version__ == version("posteriori")


def test_importing_the_package_loads_no_exported_module():
    modules = list_imported_modules("pass")
    assert {name for name in modules if name.startswith("posteriori.")} == {"posteriori.errors"}
    assert "numpy" not in modules


def test_printing_a_posterior_imports_no_analysis_or_plotting():
    modules = list_imported_modules("str(posteriori.Model.parse('p ~ Beta(1, 1); k ~ Binomial(9, p)').posterior(k=7))")
    assert not [name for name in modules if name.startswith(("posteriori.analysis", "matplotlib"))]


@pytest.mark.parametrize(("class_name", "compute_result"), FACADE_CASES.values(), ids=FACADE_CASES)
def test_a_result_and_its_copies_are_the_exported_facade(class_name, compute_result):
    result = compute_result()
    for instance in (result, pickle.loads(pickle.dumps(result)), copy.copy(result)):
        assert type(instance) is getattr(posteriori, class_name)
        assert repr(instance) == repr(result)
    if class_name not in ("Marginal", "GroupMarginal"):
        assert type(result.summary()) is posteriori.Summary


@pytest.mark.parametrize(("class_name", "compute_value"), VALUE_CASES.items(), ids=VALUE_CASES)
def test_a_value_inside_a_result_has_an_exported_type(class_name, compute_value):
    assert type(compute_value()) is getattr(posteriori, class_name)


@pytest.mark.parametrize("fit", [fit_posterior, fit_groups])
def test_explanations_and_loaded_results_are_facades(fit, tmp_path):
    result = fit()
    assert type(result.explain()) is posteriori.Summary
    result.save(path := tmp_path / "result.posterior")
    assert type(posteriori.load(path)) is type(result)
    assert type(posteriori.update_saved(path, GROUPED_DATA)) is type(result)


def test_the_attempt_of_an_inference_error_is_a_facade():
    with pytest.raises(InferenceError) as caught:
        Model.parse("m ~ Normal(0, 1); y ~ Cauchy(m, 1)").posterior(y=0.5, method="importance", tolerance=1e-9)
    assert type(caught.value.attempt) is posteriori.Posterior
    assert type(caught.value.attempt["m"]) is posteriori.Marginal


def test_an_unknown_keyword_lists_the_valid_ones():
    with pytest.raises(PosterioriError, match="row is not an option\nThey are rows, data and seed"):
        BINARY.test("h", "y", row=3)
