"""Hosts as they come."""

from dmagate.bench import plan
from dmagate.builds import programs
from dmagate.errors import SetupError


def test_a_program_that_cannot_be_had_costs_only_its_workload(reference, monkeypatch):
    def files_of(names):
        if "memccat" in names:
            raise SetupError("no mirror")
        return {}

    monkeypatch.setattr(programs, "files_of", files_of)
    boot, lost = plan.tasks(reference, ["memcached", "memory"], ["off"], ["e1000e"], "", False)
    assert boot.args[1] == [step for name, _, step in plan.STEPS if name == "memory"]
    assert lost().problem == "memcached: memccat cannot be had: no mirror"
    assert len(list(plan.tasks(reference, ["memory"], ["off"], ["e1000e"], "", False))) == 1
