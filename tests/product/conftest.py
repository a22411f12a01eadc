import shutil
import subprocess

import pytest

from tests.product.manual import REPOSITORY


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """A git repository of the working tree, so that building leaves nothing in the checkout."""
    left_out = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.gguf", "__pycache__", "*venv*")
    folder = shutil.copytree(REPOSITORY, tmp_path_factory.mktemp("source") / "clone", ignore=left_out)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "--message", "Copy the working tree"]):
        subprocess.run([*git, *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="session")
def wheel(clone, tmp_path_factory):
    """Built from the sdist, which lies beside it. Nothing is on the path, so no compiler is."""
    from tests.product.environments import UV, Environment

    environment = Environment.create(tmp_path_factory.mktemp("building") / "venv")
    environment.run([UV, "build", "--out-dir", "dist", clone], PATH=str(environment.prefix / "bin"))
    (built,) = environment.prefix.glob("dist/*.whl")
    return built


@pytest.fixture
def prefix(tmp_path):
    """For an environment, which may take gigabytes."""
    yield tmp_path / "venv"
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)
