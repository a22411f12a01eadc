from pathlib import Path

import pytest

from tests.support.folders import fill


@pytest.fixture(params=["folder", "hub"])
def place(request, tmp_path):
    """Puts files into a folder or a Hub repository, and returns its reference: one rule holds for both."""

    def place(files):
        if request.param == "folder":
            return fill(tmp_path / "mes modèles", files)
        request.getfixturevalue("hub").publish("org/repo", files)
        return Path("org/repo")

    return place
