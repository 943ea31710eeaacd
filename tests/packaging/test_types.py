import shutil
import sys
from pathlib import Path

import pytest

from tests.packaging.running import succeed


@pytest.mark.sqlite  # The database plays no part, so once is enough.
@pytest.mark.timeout(300)
def test_mypy_accepts_correct_usage_of_the_wheel_and_rejects_each_mistake(installed, tmp_path):
    """Without the django-stubs plugin, which a user need not have."""
    usage = shutil.copy(Path(__file__).with_name("typed_usage.py"), tmp_path)
    said = succeed(sys.executable, "-m", "mypy", "--strict", "--python-executable", installed, usage, cwd=tmp_path)
    assert "no issues found" in said
