"""The set-up scripts, with a stand-in for the package manager: a test must not change the machine."""

import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"


def require(folder, program="nats-server", **programs):
    for name, body in {"id": "echo 1000", "sudo": '"$@"', "env": 'shift; "$@"', **programs}.items():
        path = folder / name.replace("_", "-")
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
    command = ["/bin/sh", SCRIPTS / "require.sh", program]
    return subprocess.run(command, env={"PATH": str(folder)}, capture_output=True, text=True)


@pytest.mark.parametrize(("manager", "said"), [("apt_get", "  sudo env"), ("brew", "  brew install nats-server")])
def test_a_missing_program_is_installed_and_the_command_is_shown(tmp_path, manager, said):
    install = f'if [ "$1" = install ]; then {shutil.which("cp")} "$0" "$PATH/nats-server"; fi'
    done = require(tmp_path, **{manager: install})
    assert done.returncode == 0 and said in done.stdout
    again = require(tmp_path)
    assert (again.returncode, again.stdout) == (0, "")


def test_postgres_comes_from_its_package_and_counts_as_installed_off_the_path(tmp_path):
    install = 'if [ "$1" = install ]; then echo "exit 0" > "$PATH/ls"; fi'
    done = require(tmp_path, "postgres", apt_get=install, ls="exit 1")
    assert done.returncode == 0 and done.stdout.endswith("--no-install-recommends postgresql\n")


@pytest.mark.parametrize("managers", [{}, {"apt_get": "exit 100"}, {"apt_get": "exit 0"}])
def test_an_install_that_does_not_happen_is_a_failure(tmp_path, managers):
    done = require(tmp_path, **managers)
    assert done.returncode == 1 and "Could not install nats-server" in done.stderr


def test_a_python_that_is_missing_is_named_with_the_remedy(tmp_path):
    done = subprocess.run(["sh", SCRIPTS / "venv.sh", tmp_path / "python", tmp_path / "venv"], capture_output=True)
    assert done.returncode == 1 and b"make PYTHON=" in done.stderr
