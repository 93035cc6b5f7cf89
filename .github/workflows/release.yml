# Builds the wheel and the archive of its sources, tests them, and attaches both to a tag's release.
name: release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
jobs:
  build:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 90
    steps:
      # The mirror keeps the source only of current versions.
      - run: apt-get update && apt-get upgrade --yes && apt-get install --yes ca-certificates git make
      - uses: actions/checkout@v4
      - run: make dist ARGS=--release
      - run: DMAGATE_DIST=dist .venv/bin/pytest harness/tests/slow/test_dist.py
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes dmagate-*
        env:
          GH_TOKEN: ${{ github.token }}
