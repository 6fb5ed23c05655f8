"""A pytest plugin that lowers Hypothesis's `max_examples` on emulated CPUs, for `make cpus`."""

import pytest
from hypothesis import settings


@pytest.hookimpl(trylast=True)
def pytest_configure():
    settings.register_profile("reduced", settings.get_profile("seeded"), max_examples=20)
    settings.load_profile("reduced")
