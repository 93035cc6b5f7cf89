"""`tinyconfig` with what `dmagate config` prints loses no variant, and without a firewall only those that need one."""

from expected import lacking, pieces_lacking
from helpers import build_folder

from dmagate.builds import linux


def test_the_printed_config_is_enough_and_a_missing_firewall_costs_only_its_variants(dmagate, reference):
    fragment = dmagate("config").exits(0).stdout
    whole = dmagate("run -p strict --kernel", build_folder("tiny", fragment)).exits(0)
    assert lacking(whole) == {}
    before = whole.verdicts

    folder = build_folder("tiny", fragment.replace("CONFIG_NF_TABLES=y\n", ""))
    assert "NF_TABLES" not in linux.options_in(folder / ".config")
    ran = dmagate("run -p strict --kernel", folder).exits(3)
    assert pieces_lacking(ran) == {"firewall", "string-match"}
    assert all(name.startswith("firewall.") for name, verdict in ran.verdicts.items() if verdict != before[name])
