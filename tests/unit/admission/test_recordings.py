"""The model against verdicts recorded from the real kubelet."""

import json

import pytest
from typer.testing import CliRunner

from numafit_cli.main import app
from tests.shared_data import SHARED, needs_shared

RECORDINGS = sorted(path for path in SHARED.glob("admission/*.json") if ".expected" not in path.suffixes)


@needs_shared
@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_replay_prints_what_the_kubelet_did(path):
    result = CliRunner().invoke(app, ["replay", str(path), "-o", "json"], catch_exceptions=False)
    assert json.loads(result.stdout) == json.loads(path.with_suffix(".expected.json").read_text())
    assert (result.exit_code, result.stderr) == (0, "")
