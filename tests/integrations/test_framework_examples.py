import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecationWarning")  # from LlamaIndex itself
@pytest.mark.parametrize(
    ("name", "ends_with"),
    [
        ("langchain_agent", "phone: Your booking is H-17."),
        ("llamaindex_agent", "phone: Your booking is H-17."),
        ("openai_agent", "phone: Your booking is H-17."),
        ("function_tools", "variables: {'hotel': 'H-17', 'spent': 120}"),
        ("mcp_client", "second run reads: {'hotel': 'H-17', 'spent': 120}"),
    ],
)
def test_the_example_runs(name, ends_with, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert capfd.readouterr().out.splitlines()[-1] == ends_with
    assert list(tmp_path.iterdir()) == []


def test_a_missing_extra_gives_the_install_line():
    program = """
import importlib, sys

class Absent:
    def find_spec(self, name, *rest):
        if name.startswith(("langchain", "llama_index", "agents", "mcp", "jsonschema")):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, Absent())
for extra in sys.argv[1:]:
    try:
        importlib.import_module(f"flowstate.integrations.{extra}")
    except ImportError as error:
        print(error)
from flowstate.cli import main
sys.exit(main(["mcp", "unused"]))
"""
    extras = ["langchain", "llamaindex", "openai", "tools", "mcp"]
    done = subprocess.run([sys.executable, "-c", program, *extras], capture_output=True, text=True)
    lines = (done.stdout + done.stderr).splitlines()
    assert [line.partition("pip install ")[2] for line in lines] == [f"'.[{extra}]'" for extra in [*extras, "mcp"]]
    assert done.returncode != 0
