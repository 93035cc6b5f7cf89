"""The result of one trial."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effect:
    """What a trial returns: whether the fault had its effect. `detail` goes into the evidence."""

    seen: bool
    detail: str = ""
    control: str = ""  # what, in this very trial, showed that a miss was aimed right
