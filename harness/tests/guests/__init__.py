"""The tests that need real guests or other things that are built or fetched. `make test` runs them and quick/."""
