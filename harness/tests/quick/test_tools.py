"""What doctor says of the host."""

import shutil


def test_doctor_names_a_missing_program_and_its_package(command, inject):
    inject(shutil, "which", lambda real, name, **options: None if name == "nft" else real(name, **options))
    assert "apt install nftables" in command("doctor").exits(3).stdout


def test_without_apt_doctor_names_the_tools_of_check(command, inject):
    inject(shutil, "which", lambda real, name, **more: None if name in ("apt-get", "ip") else real(name, **more))
    assert "install iproute2, if you use `check`" in command("doctor").stdout
