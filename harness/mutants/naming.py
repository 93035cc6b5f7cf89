"""Whether a red run names the code that a regression has changed."""

import re
from collections.abc import Iterable

from mutants.planting import function_in
from mutants.regressions import Regression

DMA_LAYER = ("drivers/iommu/", "kernel/dma/", "mm/dmapool.c")


def in_map_path(regression: Regression) -> bool:
    """Whether it lies in the DMA layer, or changes a driver's call of that."""
    texts = (regression.function, *(edit.old for edit in regression.edits))
    return regression.file.startswith(DMA_LAYER) or any(re.search("dma_map|unmap", text) for text in texts)


def is_named(regression: Regression, output: str, sources: Iterable[str]) -> bool:
    """Whether the output has the changed function, or one of the sources' that calls it."""
    words, call = set(re.findall(r"\w+", output)), re.compile(rf"\b{regression.function}\(")
    callers = (text for text in sources if call.search(text))
    return regression.function in words or any(
        call.search(text, body.start, body.stop)
        for text in callers
        for word in words
        if "_" in word and f"{word}(" in text and (body := function_in(text, word))
    )
