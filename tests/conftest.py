"""Moves a run that has cluster tests into the lab's namespaces. Unit tests alone need no privilege."""

import os
import sys
from pathlib import Path

import pytest

from numafit.errors import NumafitError
from numafit_lab import entry, isolation

CLUSTER_TESTS = Path(__file__).resolve().parent / "cluster"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    needs_lab = any(item.path.resolve().is_relative_to(CLUSTER_TESTS) for item in session.items)
    if not needs_lab or config.option.collectonly or isolation.inside():
        return
    # The new process needs the real stdin, stdout and stderr back.
    if capture := config.pluginmanager.get_plugin("capturemanager"):
        capture.stop_global_capturing()
    sys.stderr.write("\nStarting again inside the lab's namespaces, for the cluster tests.\n")
    os.chdir(config.invocation_params.dir)
    try:
        entry.execute([sys.executable, "-P", "-m", "pytest", *map(str, config.invocation_params.args)])
    except NumafitError as error:
        pytest.exit(f"{error}\nThe tests under tests/unit run without the lab.", returncode=1)
