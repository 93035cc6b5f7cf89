"""The lines of a call trace."""

import subprocess
from dataclasses import replace

from dmagate.guest.lines import lines_of_frames


def test_frames_get_their_lines_where_there_is_debug_information(reference, tmp_path):
    (tmp_path / "a.c").write_text("int one(void)\n{\n\treturn 1;\n}\nint main(void) { return one(); }\n")
    subprocess.run("gcc -g a.c -o vmlinux && gcc -g -c a.c -o mine.ko", shell=True, cwd=tmp_path, check=True)
    kernel = replace(reference.kernel, vmlinux=tmp_path / "vmlinux", modules=tmp_path, options={"DEBUG_INFO": "y"})
    frames = ["one+0x9", " ? one+0x9/0xb [mine]"]
    lines = lines_of_frames(kernel, [*frames, "gone+0x9", "one+0x9 [other]", "one, which ran two"])
    assert lines == dict.fromkeys(frames, f"{tmp_path}/a.c:3")
    assert lines_of_frames(reference.kernel, ["vfs_read+0x9"]) == {}
