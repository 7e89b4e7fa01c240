import re
import subprocess
import sys
from pathlib import Path


def test_the_robot_recalls_a_grasp_that_it_made_without_a_link(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "robot_loop.py"
    done = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"(\d+) steps exist on the robot alone", done.stdout)[1]) >= 200
    assert "all 400 steps" in done.stdout
    assert "At tick 250 it grasped" in done.stdout
    assert done.stdout.endswith("exact: True\n")
