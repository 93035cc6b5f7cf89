"""Each file is a job of `make test-slow`, and jobs.toml lists them."""
