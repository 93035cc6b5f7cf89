"""Fetches an upstream release tarball, and checks its maintainer's signature."""

import lzma
import os
import shutil
import tempfile
from pathlib import Path
from urllib.request import urlopen

from dmagate.errors import SetupError
from dmagate.host import commands

KEYS = Path(__file__).with_name("keys")
URLS = {
    "linux": "https://cdn.kernel.org/pub/linux/kernel/v6.x/linux-6.12.122.tar.xz",
    "mainline": "https://cdn.kernel.org/pub/linux/kernel/v7.x/linux-7.3.8.tar.xz",
    "qemu": "https://download.qemu.org/qemu-11.1.4.tar.xz",
}


def _download(url: str, path: Path) -> None:
    try:
        with urlopen(url, timeout=60) as response, path.open("wb") as file:
            shutil.copyfileobj(response, file)
    except OSError as error:
        raise SetupError(f"cannot download {url}: {error}") from error


def fetch(project: str, url: str, into: Path) -> None:
    tarball = into / "source.tar.xz"
    maker = "qemu" if project == "qemu" else "linux"
    keys = os.environ.get("DMAGATE_KEYS") or KEYS / f"{maker}.asc"
    _download(url, tarball)
    with tempfile.TemporaryDirectory(dir=into) as scratch:
        signature, keyring, signed = (Path(scratch, name) for name in ("signature", "keys.gpg", "source.tar"))
        try:
            if maker == "linux":  # kernel.org signs the tarball before it compresses it
                _download(url.removesuffix(".xz") + ".sign", signature)
                with lzma.open(tarball) as packed, signed.open("wb") as plain:
                    shutil.copyfileobj(packed, plain)
            else:
                _download(url + ".sig", signature)
                signed = tarball
            commands.output(["gpg", "--homedir", scratch, "--output", keyring, "--dearmor", keys])
            commands.output(["gpgv", "--homedir", scratch, "--keyring", keyring, signature, signed])
        except (SetupError, lzma.LZMAError, EOFError) as error:
            raise SetupError(f"cannot verify the signature of {url}: {error}") from error
