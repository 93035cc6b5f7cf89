"""Turns results into an exit code, by the claims, a baseline and the waivers."""
