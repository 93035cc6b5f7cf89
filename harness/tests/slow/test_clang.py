"""A kernel that is built with clang, LTO, kCFI and KASAN, and takes no modules."""

from expected import lacking
from helpers import build_folder

from dmagate.builds import linux

OPTIONS = ("LTO_CLANG_THIN", "CFI_CLANG", "X86_KERNEL_IBT", "KASAN", "KASAN_OUTLINE")


def test_clang_with_lto_and_kasan(dmagate, reference):
    fragments = [each.read_text() for each in (linux.TESTABLE, linux.CONFIGS / "reference.config")]
    fragment = "\n".join([*fragments, *(f"CONFIG_{name}=y" for name in OPTIONS), "CONFIG_FRAME_WARN=0\n"])
    fragment = fragment.replace("CONFIG_MODULES=y\n", "").replace("CONFIG_DMAPOOL_TEST=m\n", "")
    folder = build_folder("clang", fragment, "LLVM=-19")
    assert {*OPTIONS, "MODULES"} & set(linux.options_in(folder / ".config")) == {*OPTIONS}
    ran = dmagate("run -p strict --kernel", folder).exits(0)
    assert lacking(ran) == {}
    assert ran.verdicts["sweep.pool.strict.nvme.intel"] == "exposed"  # this needs the canary module
    assert ran.verdicts["firewall.rewrite.strict.e1000e.intel"] == "blocked"
