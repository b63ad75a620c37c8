import atexit
import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing PyTorch and its kin makes very many objects, and hardly any garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Or Triton reports them as leaks.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Each command collects garbage, and would walk all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    """Commands that tests start run this checkout, and leave the user's cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2] / "python"), prepend=os.pathsep)
        patch.setenv("TIERCEL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture(scope="session")
def _small_inputs(tmp_path_factory):
    from small_run import SmallRun

    return SmallRun.make_inputs(tmp_path_factory.mktemp("small"))


@pytest.fixture
def small_run(_small_inputs, tmp_path):
    from small_run import SmallRun

    return SmallRun(*_small_inputs, tmp_path / "out")
