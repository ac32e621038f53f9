"""Naming and placing the values that a call has made, for the policies and the checked calls that need it.

A name is a submodule's path, an operator, its occurrence there and which of its results. Finding the submodule takes a
look at the stack, so it is done only for operators that the partitioner might save something of.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ckpt.compat import frames
from ckpt.engine.capture.learning import Outcome, Product
from ckpt.engine.capture.recording import Recording
from ckpt.engine.capture.storages import NO_TENSOR, Fresh, Slot
from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import Kind, has_no_fixed_order
from ckpt.engine.graph.values import Node, Placement, Value

_CHEAP, _MATMUL = Kind.CHEAP, Kind.MATMUL
_OWN_FRAMES = 3  # at least: `describe`, the method of `Calls`, and the mode or the recorder


class Namer:
    def __init__(self, recording: Recording) -> None:
        self.recording, self.is_on = recording, recording.names_values
        # A call that is checked, or that chooses what to save, or that a rerun may skip, needs all there is to know.
        self.looks_closely = recording.checked or recording.partitioner.solving or recording.intensive is not None
        labels = None if self.looks_closely else recording.partitioner.labels
        self.names: Callable[[frozenset[str]], object] = bool if labels is None else labels.intersection

    def describe(self, outcome: Outcome, fresh: list[Fresh]) -> None:
        recording, path = self.recording, None
        for recipe, products, _, _ in outcome.steps:
            node = fresh[products[0][0]][1].value.node
            assert node is not None
            for source in node.inputs:
                if not source.weight:
                    break
            else:
                for product in products:
                    fresh[product.place][1].value.weight = True
            if not (recipe.always_named or self.names(recipe.labels)):
                continue
            if path is None:  # the running submodule, and how often it has run each of this call's operators before
                path, counts, firsts = "", recording.counts, {}
                if self.is_on:
                    path = frames.module_path(recording.paths, _OWN_FRAMES)
                    for label, count in outcome.counts:
                        firsts[label] = first = counts.get(site := (path, label), 0)
                        counts[site] = first + count
            node.path = path
            if recipe.kind is not _CHEAP:
                node.compute_intensive = _is_intensive(node, outcome)
            for product in products:
                tensor, slot, _ = fresh[product.place]
                value = slot.value
                if firsts and (name := product.name) is not None:
                    value.name = path, name[0], firsts[name[0]] + name[1], name[2]
                if self.looks_closely or outcome.marks_values:
                    self._look_at(node, product, outcome, slot, tensor)
                else:
                    recording.place(value, node, tensor)
            if self.looks_closely:
                recording.graph.nodes.append(node)
                if outcome.attention:
                    recording.attention.add(outcome.attention)

    def _look_at(self, node: Node, product: Product, outcome: Outcome, slot: Slot, tensor: Tensor) -> None:
        recording, value = self.recording, slot.value
        if self.looks_closely or node.traits.verdict is not None:
            value.layout = storage.layout_of(tensor)
        if product.decides:
            value.node, value.name, value.placement = None, None, Placement.SAVE
            recording.storages.hold(value, tensor)
        else:
            recording.place(value, node, tensor)
        if product.blank:
            value.blank, slot.own = True, NO_TENSOR
        if recording.checked:
            self._prepare_check(value, node, product, outcome, tensor)
            slot.own = NO_TENSOR

    def _prepare_check(self, value: Value, node: Node, product: Product, outcome: Outcome, tensor: Tensor) -> None:
        unordered = any(has_no_fixed_order(info, tensor.is_cpu) for info in outcome.operators)
        self.recording.storages.met_unordered |= unordered
        sources = () if product.is_mask else node.inputs
        value.prepare_check(tensor, sources, product.comparable, unordered)
        if unordered and tensor.itemsize == 2 and any(info.unordered for info in outcome.operators):
            # A 16-bit scatter rounds at every addition, so no tolerance holds for all numbers of addends.
            value.tolerance, value.expected = math.inf, None
        if product.decides:  # it is saved, so what reads it gets the same bytes. A rerun must choose the same again.
            value.comparable, value.expected = True, value.checksum


def _is_intensive(node: Node, outcome: Outcome) -> bool:
    """A product of two activations, as in unfused attention, is cheap for the bytes that it would keep."""
    recipe: Any = node.traits
    if recipe.kind is _MATMUL:
        inputs, shift = node.inputs, len(recipe.blank)  # an unused addend comes first
        for operand in outcome.operands:
            for index in operand:
                if index < shift or not inputs[index - shift].weight:
                    break
            else:
                return True
        return False
    if recipe.kind is Kind.FOREIGN:  # priced by what it is handed
        return any(value.weight and recipe.is_matrix[index] for index, value in enumerate(node.inputs))
    return recipe.kind is not Kind.COLLECTIVE
