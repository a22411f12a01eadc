"""Let the virtual environment of the interpreter in argv[1] import this interpreter's packages, after its own.

`venv --system-site-packages` would pass over an environment that is itself virtual.
"""

import site
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    folder = subprocess.check_output([sys.argv[1], "-c", "import site; print(site.getsitepackages()[0])"], text=True)
    ours = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
    Path(folder.strip(), "shared.pth").write_text("".join(f"import site; site.addsitedir({path!r})\n" for path in ours))
