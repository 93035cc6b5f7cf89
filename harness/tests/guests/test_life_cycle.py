"""A plain run prints the fewest steps that lead to what it finds."""

import shlex

from expected import assert_as_recorded

from guests.test_rules import run


def printed_check(ran):
    line = next(line for line in ran.stdout.splitlines() if line.strip().startswith("shortest:"))
    return shlex.split(line.partition("shortest:")[2])[1:]


def failing(ran):
    return {each["id"]: each["check"] for each in ran.exits(1).results["causes"]}


def test_a_sequence_shrinks_to_its_guilty_step_and_the_printed_command_finds_it_again(command, planted):
    ran = run(command, planted.parts, "nvme-discard-is-writable", "-k", "reach.idle")
    option, script = failing(ran)[cause := "needlessly-writable:nvme_prep_rq"]
    assert option == "-c" and "blkdiscard" in script and script.count(";") == 1
    again = command(*printed_check(ran))
    again.out /= "repeat"
    assert cause in failing(again)


def test_virtio_net_big_enters_its_own_receive_path(command, reference):
    ran = command("run -j1 -p strict -d virtio-net-big -k ring.length").exits(0)
    assert_as_recorded(ran)
    assert ran.cell["variants"]["one-too-many"]["verdict"] == "blocked"
    assert "receive_mergeable" not in ran.results["coverage"]["virtio_net"]["functions"]["ran"]
    assert "give_pages" in ran.results["coverage"]["virtio_net"]["functions"]["ran"]
