import json
import re
import subprocess
import sys
from pathlib import Path

from chat import assistant, calling, completion, endpoint

EXAMPLE = Path(__file__).parents[2] / "examples" / "trip.py"


def run(*arguments):
    return subprocess.run([sys.executable, EXAMPLE, *arguments], capture_output=True, text=True, check=True).stdout


def test_offline_the_hotel_is_rebooked_by_its_original_id_in_fewer_tokens():
    output = run()
    before, after = re.findall(r"\{'city': '(\w+)', 'id': '(HB-\d+)'\}", output)
    assert (before[0], after[0], before[1]) == ("Kyoto", "Osaka", after[1])
    bounded, full = map(int, re.findall(r"1 of 1 rebooked, (\d+) prompt tokens", output))
    assert bounded < full / 4


def test_with_an_endpoint_it_reports_what_the_model_did():
    def answer(body):
        if len(body["messages"]) > 20:
            return completion(assistant("That is too much to read."))
        booking_id = re.search(r"HB-\d+", json.dumps(body["messages"])).group()
        return completion(calling(body["tools"][0]["function"]["name"], booking_id=booking_id, city="Osaka"))

    with endpoint(answer) as (url, _):
        output = run("--url", url, "--model", "small")
    assert "bounded context: 1 of 1 rebooked, 111 prompt tokens" in output
    assert "full history: 0 of 1 rebooked" in output
