import tarfile
import zipfile
from pathlib import PurePath

from tests.support.commands import ROOT


def package_files():
    found = {
        str(path.relative_to(ROOT))
        for path in (ROOT / "django_queuety").rglob("*")
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    }
    assert {"py.typed", "templates", "static", "migrations"} <= {PurePath(name).parts[1] for name in found}
    return found


def test_the_wheel_is_the_whole_package_and_nothing_else(dist):
    [path] = dist.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        names = set(wheel.namelist())
    metadata = {name for name in names if ".dist-info/" in name}
    assert names - metadata == package_files()
    assert any(name.endswith("/LICENSE") for name in metadata)


def test_the_sdist_has_the_package_the_manual_and_the_tests(dist):
    [path] = dist.glob("*.tar.gz")
    with tarfile.open(path) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert package_files() | {"LICENSE", "README.md", "docs/tutorial.md", "tests/conftest.py"} <= names
    assert not [name for name in names if name.startswith((".venv", ".cache")) or name.endswith((".pyc", ".sqlite3"))]
