"""Debian's Chromium, and the accessibility checker that runs in it."""

import shutil
import subprocess
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from dmagate.host import cache

AXE = "axe-core@4.14.1"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium():
    program = shutil.which("chromium")
    assert program, "the page's tests need chromium; `make test` installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


def _install_axe(folder):
    subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit", "--prefix", folder, AXE], check=True)


def violations(page):
    """Each rule that the page breaks as it stands, with a place."""
    if not page.evaluate("'axe' in window"):
        folder = cache.entry("test-packages", cache.key(AXE), _install_axe)
        page.evaluate((folder / "node_modules/axe-core/axe.min.js").read_text())
    options = {"resultTypes": ["violations"], "preload": False, "rules": {"target-size": {"enabled": True}}}
    found = page.evaluate("options => axe.run(options).then(all => all.violations)", options)
    return {each["id"]: each["nodes"][0]["html"] for each in found}
