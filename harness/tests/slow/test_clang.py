"""A kernel that is built with clang, LTO and KASAN."""

import subprocess

from expected import lacking
from helpers import build_folder

from dmagate.builds import linux, toolchain

OPTIONS = ("LTO_CLANG_THIN", "KASAN", "KASAN_OUTLINE")


def test_clang_with_lto_and_kasan(dmagate, reference):
    fragments = [each.read_text() for each in (linux.TESTABLE, linux.CONFIGS / "reference.config")]
    fragment = "\n".join([*fragments, *(f"CONFIG_{name}=y" for name in OPTIONS), "CONFIG_FRAME_WARN=0\n"])
    folder = build_folder("clang", fragment, "LLVM=1")
    assert set(OPTIONS) <= set(linux.options_in(folder / ".config"))
    ran = dmagate("run -p strict --kernel", folder).exits(0)
    assert lacking(ran) == {}
    assert ran.verdicts["sweep.pool.strict.nvme.intel"] == "exposed"  # this needs the canary module
    assert ran.verdicts["firewall.rewrite.strict.e1000e.intel"] == "blocked"


def test_a_fetched_clang_needs_no_library_of_the_hosts(tmp_path):
    tools = toolchain.fetch("clang", 19)
    script = "echo 'int one;' | clang-19 -flto=thin -xc -c - -o a.o && ld.lld-19 -r a.o -o b.o && llvm-nm-19 b.o"
    assert "one" in subprocess.check_output(script, shell=True, cwd=tmp_path, env={"PATH": tools.path[0]}, text=True)
    loaded = subprocess.check_output([f"{tools.path[0]}/clang-19"], env={"LD_TRACE_LOADED_OBJECTS": "1"}, text=True)
    assert all(str(tools.root) in line for line in loaded.splitlines() if "vdso" not in line), loaded
