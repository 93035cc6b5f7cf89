"""What a user's scenario can import and bring along, and how its mistakes are reported."""

from quick import test_api
from quick.test_api import SCENARIO

write = test_api.write


def test_a_scenario_runs_its_own_program(command, reference, write):
    assert command(write(SCENARIO)).exits(0).cell["verdict"] == "exposed"


def test_a_mistake_in_a_trial_names_its_line(command, reference, write):
    cell = command(write(SCENARIO.replace("page.plant()", "page.plant(5)"))).exits(3).cell
    assert cell["verdict"] == "inconclusive"
    assert "my_own.py, line 8: TypeError" in cell["reason"]
