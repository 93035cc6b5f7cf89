"""The machine that dmagate itself runs on: its programs, files, cache and terminal."""
