"""The tests that need no QEMU, no build and no network: `make test-quick`."""
