"""The script that `--completion bash` prints completes commands, options, choices and file names."""

import shutil
import subprocess

import pytest


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("typed_text", "expected_completion"),
    [("es", "estimator"), ("infer --rep", "--report"), ("mle --format j", "json"), ("infer li", "line.model")],
)
def test_bash_offers_the_only_matching_completion(run_cli, typed_text, expected_completion, tmp_path):
    result = run_cli("--completion", "bash")
    assert result.exit_code == 0
    (tmp_path / "line.model").touch()
    request = f"COMP_WORDS=(posteriori {typed_text}); COMP_CWORD={len(typed_text.split())}; _shtab_posteriori"
    script = "\n".join([result.stdout, request, "echo ${COMPREPLY[@]}"])
    process = subprocess.run(["bash"], input=script, capture_output=True, text=True, cwd=tmp_path)
    assert process.stdout.split() == [expected_completion]
