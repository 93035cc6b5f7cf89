"""Judges `as-shipped` from the trials of `deferred`, where the two are known to be one guest.

They differ only in kernel arguments. No look at a guest can prove that those change nothing, so this is only for the
reference kernel: in its source they set what its config does, and a note in the log. Each boot of `as-shipped` still
runs its first cell, which has to find all that is read back to be as under `deferred`.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace

from dmagate.cell import verdicts
from dmagate.cell.facts import CellFacts
from dmagate.cell.plan import CellKey
from dmagate.cell.record import Record
from dmagate.cell.work import Task

TWINS = {"as-shipped": "deferred"}


def _twin(key: CellKey) -> CellKey:
    return replace(key, protection=TWINS.get(key.protection, ""))


def _as_of(key: CellKey, twin: Record) -> Record:
    where = {"protection": key.protection, "cells": [key.id]}
    causes = tuple(each.model_copy(update=where, deep=True) for each in twin.facts.causes)
    facts = twin.facts.model_copy(update={"causes": causes, "shared_from": twin.key.id})
    evidence = {name: deepcopy(value) for name, value in twin.evidence.items() if name != "seconds"}
    return replace(twin, key=key, facts=facts, evidence=evidence, samples=[])


class Twins:
    def __init__(self, tasks: Sequence[Task]) -> None:
        """`tasks` are in their order."""
        keys = {task.key for task in tasks}
        self._firsts = {task.key.boot: task.key for task in reversed(tasks) if _twin(task.key) in keys}
        self.waiting = [each for each in tasks if _twin(each.key) in keys and each.key != self._firsts[each.key.boot]]
        self._wanted = {*self._firsts.values(), *(_twin(task.key) for task in self.waiting)}
        self._records: dict[CellKey, Record] = {}

    def note(self, record: Record) -> None:
        if record.key in self._wanted:
            self._records[record.key] = replace(record, evidence=deepcopy(record.evidence), samples=[])

    def _alike(self, own: CellFacts, twin: CellFacts) -> bool:
        if verdicts.doubt_of(own) or verdicts.doubt_of(twin) or not own.readback:
            return False
        return own.readback == twin.readback

    def shared(self) -> Iterator[tuple[Task, Record | None]]:
        """Each waiting task, with its record unless it has to run after all."""
        for task in self.waiting:
            first, twin = self._records[self._firsts[task.key.boot]], self._records[_twin(task.key)]
            yield task, _as_of(task.key, twin) if self._alike(first.facts, twin.facts) else None
