"""Install the baseline libraries in a virtual environment of their own."""

import site
import subprocess
import sys
import sysconfig
from pathlib import Path

BASELINES_DIRECTORY = Path(__file__).resolve().parent / ".baselines"
REQUIREMENTS = {"sb3": "stable-baselines3==2.9.2", "sbx": "sbx-rl==0.28.0"}


def install_baselines(libraries: set[str]) -> str:
    """Return that environment's Python. It also sees this one's packages, so both sides use the same torch."""
    python = BASELINES_DIRECTORY / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", BASELINES_DIRECTORY], check=True)
    site_packages = sysconfig.get_path("purelib", "venv", {"base": str(BASELINES_DIRECTORY)})
    Path(site_packages, "project.pth").write_text("\n".join(site.getsitepackages()))
    requirements = [REQUIREMENTS[library] for library in sorted(libraries | {"sb3"})]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
    return str(python)
