"""Every command writes a plot with `--plot` and an HTML report with `--report`. All data are synthetic."""

import pytest
from matplotlib.image import imread

from posteriori import Model
from posteriori.cli.commands import COMMANDS
from tests.support.reports import read_report_sections

BETA_BINOMIAL = "p ~ Beta(1, 1); k ~ Binomial(10, p)"
ARGUMENTS_BY_COMMAND = {
    "infer": ["-e", BETA_BINOMIAL, "--set", "k=[7,2]", "--set", 'shop=["u","v"]', "--by", "shop"],
    "update": ["coin.posterior", "--set", "k=3"],
    "estimator": ["-e", BETA_BINOMIAL, "--target", "p", "--given", "k"],
    "test": ["-e", "b ~ Bernoulli(0.3); x ~ Normal(b, 1)", "--hypothesis", "b", "--given", "x"],
    "mle": ["-e", BETA_BINOMIAL, "--set", "k=7"],
    "compare": ["-e", BETA_BINOMIAL, "k ~ Binomial(10, 0.5)", "--set", "k=7"],
    "simulate": ["-e", BETA_BINOMIAL + "; far ~ Normal(1e17, 1)", "-n", "100"],
    "benford": ["ledger.csv"],
    "example": ["coin"],
}


@pytest.mark.parametrize("command", COMMANDS)
def test_command_writes_a_plot_and_a_report(run_cli, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ledger.csv").write_text("amount\n" + "\n".join(str(2**exponent) for exponent in range(50)))
    if command == "update":
        Model.parse(BETA_BINOMIAL).posterior({"k": 7}).save("coin.posterior")
    result = run_cli(command, *ARGUMENTS_BY_COMMAND[command], "--plot", "plot.png", "--report", "page.html")
    assert result.exit_code == 0, result.stderr
    sections = read_report_sections(tmp_path / "page.html")
    assert "∼" in sections["Model"]
    assert {"Results", "Plots"} <= sections.keys()
    image = imread("plot.png")
    blue_pixel_count = (image[..., 2] - image[..., 0] > 0.3).sum()
    assert blue_pixel_count > 200


@pytest.mark.parametrize("arguments", [["--plot", "data.csv"], ["--report", "a.png"], ["--plot", "no/such/a.png"]])
def test_invalid_output_path_is_a_usage_error_before_the_fit(run_cli, arguments):
    result = run_cli("infer", "-e", BETA_BINOMIAL, *arguments)
    assert result.exit_code == 2
    assert result.stdout == ""
