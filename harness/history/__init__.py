"""dmagate's score on bugs that Linux really had."""
