"""`make dist`: a manylinux wheel that holds the built parts, and an archive of their sources. It needs Debian."""

import argparse
import os
import sys
import tempfile
from itertools import starmap
from pathlib import Path

import dist_parts
import dist_sources

from dmagate.errors import SetupError
from dmagate.host import commands, paths


def make(out: Path, scratch: Path, *, release: bool) -> None:
    def run(title: str, *words: str | Path, **variables: str) -> None:
        env = os.environ | {"PATH": commands.search_path()} | variables
        commands.logged(title, [sys.executable, "-m", *words], cwd=scratch, log=scratch / "log", env=env)

    built, build = scratch / "built", ("build", "--no-isolation", f"--outdir={scratch}", str(paths.ROOT))
    dist_parts.lay_out(built)
    run("packing dmagate's source", *build, "--sdist")
    [sdist] = scratch.glob("*.tar.gz")
    archive = scratch / sdist.name.replace(".tar.gz", "-sources.tar")
    found = {*dist_sources.packages_of(dist_parts.host_files()), *map(dist_sources.agents_libc, dist_parts.FOREIGN)}
    packages = sorted(found.union(*starmap(dist_sources.unpacked_packages_of, dist_parts.foreign_files())))
    lacking = dist_sources.fetch_debian(packages, scratch / "debian")
    if lacking and release:
        raise SetupError(f"a release needs the source of {', '.join(lacking)}. Try after `apt upgrade`.")
    warning = dist_sources.INCOMPLETE.format(", ".join(lacking)) if lacking else ""
    notice = dist_sources.write_licences(packages, archive.name, warning, built / "licences")
    dist_sources.write_archive([notice, sdist, scratch / "debian"], archive)
    run("packing the wheel", *build, "--wheel", DMAGATE_BUILT=str(built))
    run("adding its libraries", "auditwheel", "repair", "--only-plat", "--wheel-dir=whole", *scratch.glob("*.whl"))
    for earlier in out.glob("dmagate-*-manylinux*.whl"):
        earlier.unlink()
    for file in (archive, *scratch.glob("whole/*.whl")):
        print(file.replace(out / file.name))
    if warning:
        print(warning, file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=paths.ROOT / "dist", help="default: dist/")
    parser.add_argument("--release", action="store_true", help="fail unless every source can be had")
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=out) as scratch:
            make(out, Path(scratch), release=arguments.release)
    except SetupError as error:
        sys.exit(f"make dist: {error}")


if __name__ == "__main__":
    main()
