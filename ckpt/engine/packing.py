"""Handing what a layer keeps to the saved-tensor hooks around it, and splitting its input across ranks."""

from __future__ import annotations

from ckpt.engine.extension import Extension
from ckpt.engine.result import CallResult
from ckpt.engine.runtime.residual import SavedTensorHooks


class Packer(Extension):
    moves_inputs = packs_outputs = True

    def __init__(self, outer_hooks: SavedTensorHooks | None, split: SavedTensorHooks | None) -> None:
        self.outer_hooks, self.split = outer_hooks, split

    def finish(self, result: CallResult) -> CallResult:
        main = result.recording.storages.find(result.inputs[0]) if result.inputs else None
        chosen = {
            value: hooks
            for value, residual in result.kept.items()
            if not residual.resident
            and (hooks := self.split if self.split and main and value == main.first else self.outer_hooks)
        }
        result.drop_to_residuals(chosen)
        for value, hooks in chosen.items():
            result.kept[value].pack(hooks, result.recording.checked)
        return result
