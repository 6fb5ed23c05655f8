import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.too_slow],
)
# This profile runs more examples, with a random seed: pytest --hypothesis-profile=thorough
settings.register_profile(
    "thorough", settings.get_profile("seeded"), derandomize=False, max_examples=5000
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference_dir():
    """The directory of external data sets with reference results."""
    directory = os.environ.get("SLRFAST_REFERENCE_DIR")
    if not directory:
        pytest.skip("SLRFAST_REFERENCE_DIR is not set")
    return Path(directory).resolve()
