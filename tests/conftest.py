import importlib
import os
import signal

import pytest
from helpers import SCRIPTS
from hypothesis import settings

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the scripts would ignore the tests' SIGHUP.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=SCRIPTS)
def script(request):
    return importlib.import_module(request.param)
