"""New virtual environments, outside the checkout."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from tests.engine.running import ENVIRONMENT, engine_flags, free_port, listening
from tests.product.manual import REPOSITORY

UV = find_uv_bin()


@dataclass
class Environment:
    prefix: Path

    @classmethod
    def create(cls, prefix):
        subprocess.run([UV, "venv", "--quiet", "--seed", "--python", sys.executable, prefix], check=True)
        (prefix / "bin" / "uv").symlink_to(UV)
        return cls(prefix)

    @classmethod
    def with_vllm(cls, prefix, *requirements, overrides=REPOSITORY / "tools" / "cpu-overrides.txt"):
        """What a user has before installing this package."""
        environment = cls.create(prefix)
        environment.run(["uv", "pip", "install", "--override", overrides, *requirements])
        environment.run(["python", REPOSITORY / "tools" / "name_vllm.py"])
        return environment

    @property
    def variables(self):
        """As after `activate`. Bytecode is kept, which shortens every start but the first."""
        path = os.pathsep.join([str(self.prefix / "bin"), os.environ["PATH"]])
        return {"PATH": path, "VIRTUAL_ENV": str(self.prefix), "PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}

    def run(self, command, cwd=None, **variables):
        """The output of a line for the shell, or of a list of words."""
        line = command if isinstance(command, str) else shlex.join(map(str, command))
        variables = os.environ | ENVIRONMENT | self.variables | variables
        settings = {"cwd": cwd or self.prefix, "env": variables, "stdout": subprocess.PIPE, "text": True}
        return subprocess.run(line, shell=True, check=True, timeout=900, **settings).stdout

    def packages(self):
        listed = json.loads(self.run("uv pip list --quiet --format json"))
        return {(package["name"], package["version"]) for package in listed}

    def serve(self, line, folder, variables=(), **arguments):
        """A `vllm serve` line, run in `folder` within the tests' limits."""
        port = free_port()
        flags = shlex.join(engine_flags(host="127.0.0.1", port=port, **arguments))
        variables = self.variables | dict(variables)
        return listening(["-c", f"exec {line} {flags}"], port, folder, variables, program="sh", cwd=folder)
