"""Naming and placing the values that a call has made, for the policies and the checked calls that need it.

A name is a submodule's path, an operator, its occurrence there and which of its results. Finding the submodule takes a
look at the stack, so it is done only for operators that the partitioner might save something of.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ckpt.compat import frames
from ckpt.engine.capture.learning import Outcome, Product
from ckpt.engine.capture.recording import Recording
from ckpt.engine.capture.storages import NO_TENSOR, Fresh, Slot
from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import Kind, has_no_fixed_order
from ckpt.engine.graph.values import Site

_CHEAP, _MATMUL = Kind.CHEAP, Kind.MATMUL
_OWN_FRAMES = 3  # at least: `describe`, the method of `CallRecorder`, and the mode or the recorder


class Namer:
    def __init__(self, recording: Recording) -> None:
        self.recording, self.tape, self.is_on = recording, recording.tape, recording.names_values
        self.weights = self.tape.weights
        # A call that is checked, or that chooses what to save, or that a rerun may skip, needs all there is to know.
        self.looks_closely = recording.checked or recording.partitioner.solving or recording.intensive is not None
        labels = None if self.looks_closely else recording.partitioner.labels
        self.names: Callable[[frozenset[str]], object] = bool if labels is None else labels.intersection

    def describe_simple(self, outcome: Outcome, inputs: Sequence[int], slot: Slot, tensor: Tensor) -> None:
        """`describe`, quicker, for a call that is one operator with one result."""
        recipe: Any = outcome.alone
        if self.looks_closely:
            self.describe(outcome, [(tensor, slot, tensor.untyped_storage())])
            return
        if self.weights.issuperset(inputs):
            self.weights.add(slot.value)
        if recipe.always_named or self.names(recipe.labels):
            tape, value = self.tape, slot.value
            recording, ((label, _),) = self.recording, outcome.counts
            place = path, _ = frames.module_path(recording.paths, _OWN_FRAMES), label
            recording.counts[place] = 1 + (occurrence := recording.counts.get(place, 0))
            intensive = recipe.kind is not _CHEAP and _is_intensive(recipe, outcome, inputs, tape.weights)
            tape.names[value], tape.sites[value] = (path, label, occurrence, 0), (site := Site(recipe, path, intensive))
            recording.place(value, site, tensor)

    def describe(self, outcome: Outcome, fresh: list[Fresh]) -> None:
        recording, tape, path = self.recording, self.tape, None
        for recipe, products, _, _ in outcome.steps:
            node: Any = tape.maker_of(fresh[products[0][0]][1].value)
            inputs = tape.inputs_of(node)
            if tape.weights.issuperset(inputs):
                tape.weights.update(fresh[product.place][1].value for product in products)
            if not (recipe.always_named or self.names(recipe.labels)):
                continue
            if path is None:  # the running submodule, and how often it has run each of this call's operators before
                path, counts, firsts = "", recording.counts, {}
                if self.is_on:
                    path = frames.module_path(recording.paths, _OWN_FRAMES)
                    for label, count in outcome.counts:
                        firsts[label] = first = counts.get(place := (path, label), 0)
                        counts[place] = first + count
            intensive = recipe.kind is not _CHEAP and _is_intensive(recipe, outcome, inputs, tape.weights)
            site = tape.sites[node] = Site(recipe, path, intensive)
            for product in products:
                tensor, slot, _ = fresh[product.place]
                if firsts and (name := product.name) is not None:
                    tape.names[slot.value] = path, name[0], firsts[name[0]] + name[1], name[2]
                if self.looks_closely or outcome.marks_values:
                    self._look_at(site, inputs, product, outcome, slot, tensor)
                else:
                    recording.place(slot.value, site, tensor)
            if self.looks_closely and outcome.attention:
                recording.attention.add(outcome.attention)

    def _look_at(
        self, site: Site, inputs: Sequence[int], product: Product, outcome: Outcome, slot: Slot, tensor: Tensor
    ) -> None:
        recording, tape, value = self.recording, self.tape, slot.value
        if self.looks_closely or site.traits.verdict is not None:
            tape.layouts[value] = storage.layout_of(tensor)
        if product.decides:
            recording.storages.hold(value, tensor)
            tape.forget_maker(value)
            tape.names.pop(value, None)
        else:
            recording.place(value, site, tensor)
        if product.blank and tape.sizes[value]:
            recording.storages.blank.add(value)
            slot.own = NO_TENSOR
        if recording.checked:
            self._prepare_check(value, () if product.is_mask else inputs, product, outcome, tensor)
            slot.own = NO_TENSOR

    def _prepare_check(
        self, value: int, sources: Sequence[int], product: Product, outcome: Outcome, tensor: Tensor
    ) -> None:
        storages = self.recording.storages
        unordered = any(has_no_fixed_order(info, tensor.is_cpu) for info in outcome.operators)
        storages.met_unordered |= unordered
        digest = storages.digests.take(value, tensor, sources, product.comparable, unordered)
        if unordered and tensor.itemsize == 2 and any(info.unordered for info in outcome.operators):
            # A 16-bit scatter rounds at every addition, so no tolerance holds for all numbers of addends.
            digest.waive()
        if product.decides:  # it is saved, so what reads it gets the same bytes. A rerun must choose the same again.
            digest.comparable, digest.expected = True, digest.checksum


def _is_intensive(recipe: Any, outcome: Outcome, inputs: Sequence[int], weights: set[int]) -> bool:
    """A product of two activations, as in unfused attention, is cheap for the bytes that it would keep."""
    if recipe.kind is _MATMUL:
        shift = len(recipe.blank)  # an unused addend comes first
        for operand in outcome.operands:
            for index in operand:
                if index < shift or inputs[index - shift] not in weights:
                    break
            else:
                return True
        return False
    if recipe.kind is Kind.FOREIGN:  # priced by what it is handed
        return any(value in weights and recipe.is_matrix[index] for index, value in enumerate(inputs))
    return recipe.kind is not Kind.COLLECTIVE
