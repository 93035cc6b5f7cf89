"""libFuzzer on the standalone NIC's parsers."""

import json
import subprocess

import pytest

from dmagate.builds import nic
from dmagate.host import paths


@pytest.mark.parametrize("parser", ["RINGS", "COMMANDS"])
def test_libfuzzer_finds_nothing_in_the_standalone_nic(tmp_path, parser):
    sources = [file for file in nic.SOURCE.glob("*.c") if file.name not in ("main.c", "pci.c")]
    libraries = subprocess.check_output(["pkg-config", "--cflags", "--libs", "glib-2.0", "json-c"], text=True).split()
    flags = ["-g", "-O1", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all", f"-DFUZZ_{parser}"]
    entry = paths.ROOT / "harness/tests/fuzz_nic.c"
    subprocess.run(["clang", *flags, "-I", nic.SOURCE, entry, *sources, *libraries], cwd=tmp_path, check=True)

    (tmp_path / "corpus").mkdir()
    known = {"device": "d", "address": 16}
    seeds = {"read": known | {"length": 9}, "write": known | {"data": "AAAA"}, "ledger": {"device": "d", "since": 0}}
    seeds |= {"race": known | {"data": "AA==", "period": 0}, "race-end": {"device": "d"}}
    seeds["register"] = {"device": "d", "bar": 4, "offset": 24, "size": 2, "value": 2}
    for name, arguments in seeds.items():
        (tmp_path / "corpus" / name).write_text(json.dumps({"execute": f"adversary-{name}", "arguments": arguments}))
    (tmp_path / "corpus/empty").write_bytes(bytes(300))
    runs = 1_000_000
    fuzz = ["./a.out", "corpus", "-seed=1", f"-runs={runs}", "-max_len=1024", "-close_fd_mask=2", "-timeout=60"]
    log = subprocess.run(fuzz, cwd=tmp_path, capture_output=True, errors="replace").stderr
    print(log[-3000:])
    assert f"Done {runs} runs" in log
