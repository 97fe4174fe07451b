"""Statistical decision theory: estimators, hypothesis tests, Bayes actions and model comparison."""
