"""Installing TaskFlow into a new environment, outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import cache_from_source
from pathlib import Path

from tests.support.servers import need
from tests.support.site import ROOT, STARTUP


def uv(*words, cwd, **variables):
    program = need("uv", shutil.which("uv") or shutil.which(ROOT / ".tools/bin/uv"))
    command = [str(word) for word in (program, "--quiet", *words)]
    return subprocess.run(command, cwd=cwd, check=True, env=os.environ | variables, stdout=subprocess.PIPE, text=True)


def install(folder, source, *, part="", also=()):
    """Returns the environment's `bin`. `source` is `wheel`, `git`, or `lowest` for the oldest libraries allowed."""
    uv("venv", "--python", sys.executable, "venv", cwd=folder)
    if source == "git":
        repository = need("A git checkout", (ROOT / ".git").exists() and ROOT).as_uri()
        wanted = [f"git+{repository}" + (f"#subdirectory={part}" if part else "")]
    else:
        uv("build", "--wheel", "--out-dir", folder, ROOT / part, cwd=folder)
        wanted = list(folder.glob("*.whl"))
    if source == "lowest":
        wanted += ["--resolution", "lowest-direct", "--requirements", ROOT / part / "pyproject.toml"]
    else:
        uv("export", "--frozen", "--no-hashes", "--no-emit-project", "--output-file", folder / "locked.txt", cwd=ROOT)
        wanted += ["--constraints", folder / "locked.txt"]
    uv("pip", "install", "--python", "venv", *wanted, *also, cwd=folder)
    return _ready(folder)


def install_beside(folder, pins):
    """As a user would: pip adds the engine to an app's environment. Returns its `bin`, and what pip has moved."""
    uv("venv", "--python", sys.executable, "venv", cwd=folder)
    uv("pip", "install", "--python", "venv", "pip", *pins, cwd=folder)
    uv("build", "--wheel", "--out-dir", folder, ROOT / "engine", cwd=folder)
    pip = [folder / "venv/bin/python", "-m", "pip"]
    before = set(subprocess.check_output([*pip, "freeze"], text=True).splitlines())
    subprocess.run([*pip, "install", "--quiet", "--no-compile", *folder.glob("*.whl")], check=True)
    subprocess.run([*pip, "check"], check=True)
    return _ready(folder), before - set(subprocess.check_output([*pip, "freeze"], text=True).splitlines())


def _ready(folder):
    [packages] = folder.glob("venv/lib/*/site-packages")
    _lend_bytecode(packages)
    shutil.copy(STARTUP / "sitecustomize.py", packages)
    return folder / "venv/bin"


def _lend_bytecode(packages):
    """uv links most libraries to the very files that this environment has compiled. That is slower than installing."""
    ours = Path(sysconfig.get_path("purelib"))
    for source in list(packages.rglob("*.py")):
        twin = ours / source.relative_to(packages)
        if (compiled := Path(cache_from_source(twin))).exists() and twin.exists() and source.samefile(twin):
            (copy := Path(cache_from_source(source))).parent.mkdir(exist_ok=True)
            shutil.copyfile(compiled, copy)
