"""Builds the wheel from a git URL, and uses it in a clean environment outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from support import EXAMPLES, ROOT, python_blocks, run, run_python

PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
CLEAN = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "EBBKV_LIBRARY")}
WITHOUT_CUDA = "--config-settings=cmake.define.EBBKV_CUDA=OFF"  # nvcc would take a minute
# Compiling the kernels takes most of an optimized build, and has no bearing on what a wheel holds.
UNOPTIMIZED = "--config-settings=cmake.define.CMAKE_C_FLAGS_RELEASE=-O0"

pytestmark = [
    pytest.mark.ci_only,
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout"),
]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """A repository with the files as they are now, committed or not."""
    repository = tmp_path_factory.mktemp("repository")
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    settings = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "--all"], ["commit", "--no-gpg-sign", "--message=Snapshot"]):
        run("git", *settings, *command, cwd=repository)
    return f"git+file://{repository}"


def clean_environment(folder, requirement):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    install = (*PIP, "--python", folder / "bin/python", "install", "--no-compile", requirement)
    run(*install, env=CLEAN, cwd=folder, timeout=1200)
    return folder / "bin"


def assert_works(programs, folder):
    def command(name, *arguments):
        return run(programs / name, *arguments, env=CLEAN, cwd=folder)

    for code in [(EXAMPLES / "quickstart.py").read_text(), *python_blocks(ROOT / "README.md")[:1]]:
        assert len(code.splitlines()) < 20
        assert "-1." in command("python", "-c", code)
    (folder / "config.yaml").write_text("tables: [{name: seen_by_the_command, dim: 4}]")
    assert "seen_by_the_command" in command("ebbkv", "check", "config.yaml")
    listing = run(*PIP, "--python", programs / "python", "list", "--format=json", env=CLEAN)
    assert {package["name"] for package in json.loads(listing)} == {"ebbkv", "numpy"}


def test_the_repaired_wheel_carries_all_that_it_needs(url, tmp_path):
    build = (
        *PIP,
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "--no-cache-dir",
        WITHOUT_CUDA,
        UNOPTIMIZED,
        url,
    )
    run(*build, env=CLEAN, cwd=tmp_path, timeout=1200)
    (built,) = tmp_path.glob("ebbkv-*-py3-none-linux_*.whl")
    run(sys.executable, "-m", "auditwheel", "repair", "-z", "1", built, cwd=tmp_path)
    (repaired,) = tmp_path.glob("wheelhouse/ebbkv-*manylinux*.whl")
    names = zipfile.ZipFile(repaired).namelist()
    assert {"ebbkv/libebbkv.so", "ebbkv/ebbkv", "ebbkv/py.typed"} <= set(names)
    assert not any("jemalloc" in name for name in names)

    programs = clean_environment(tmp_path / "environment", repaired)
    assert_works(programs, tmp_path)
    maps = run(
        programs / "python", "-c", "import ebbkv; print(open('/proc/self/maps').read())", env=CLEAN
    )
    loaded = [line for line in maps.splitlines() if "rocksdb" in line or "libyaml" in line]
    assert loaded and all("site-packages/ebbkv.libs/" in line for line in loaded)

    (packages,) = programs.parent.glob("lib/python*/site-packages")
    quickstart = (EXAMPLES / "quickstart.py").read_text()
    for imports in ("import ebbkv, torch\n", "import torch, ebbkv\n"):
        assert "-1." in run_python(imports + quickstart, env=CLEAN | {"PYTHONPATH": str(packages)})


@pytest.mark.skipif(
    os.environ.get("EBBKV_LONG_TESTS") != "1", reason="a second build: set EBBKV_LONG_TESTS=1"
)
def test_pip_installs_from_a_git_url(url, tmp_path):
    assert_works(clean_environment(tmp_path / "environment", url), tmp_path)


def test_a_source_build_names_the_package_that_it_lacks(url, tmp_path):
    hidden = {"CMAKE_FIND_ROOT_PATH": tmp_path, "CMAKE_FIND_ROOT_PATH_MODE_INCLUDE": "ONLY"}
    settings = [f"--config-settings=cmake.define.{key}={value}" for key, value in hidden.items()]
    build = [*PIP, "wheel", "--no-deps", "--no-build-isolation", "--no-cache-dir", *settings, url]
    result = subprocess.run(build, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode != 0 and "librocksdb-dev" in result.stdout + result.stderr
