"""results.json: its model, and its file."""
