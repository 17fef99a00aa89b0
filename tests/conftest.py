import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real public files: imagenet/, odd-images/, sentiment/ and tables/."""
    folder = os.environ.get("CACHECOMP_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("CACHECOMP_TEST_DATA does not name a folder")
    return Path(folder).resolve()
