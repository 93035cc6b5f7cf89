"""False values: what a driver reads from its device is made false, one value at a time."""
