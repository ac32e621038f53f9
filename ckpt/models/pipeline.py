"""Which layers each pipeline stage of a Megatron run has, and which forwards it holds at its fullest."""

from __future__ import annotations

import itertools
import re

from ckpt.models.launch import Launch

Depths = tuple[tuple[int, ...], ...]  # by stage, then by chunk

_LONGEST_LAYOUT = 8192
_LAYOUT_PART = re.compile(r"(\([^()]*\)|[EtmL])\*(\d{1,5})")


def split(layers: int, stages: int, chunks: int, ends: tuple[int | None, int | None], spare: tuple[int, int]) -> Depths:
    """`ends` are set depths of the first and last stage. `spare` are the places that the embedding and loss take."""
    fixed = {stage: depth for stage, depth in zip((0, stages - 1), ends, strict=True) if depth is not None}
    left, others = layers + sum(spare) - sum(fixed.values()), stages - len(fixed)
    if left < 0 or (left and not others):
        raise ValueError(f"The first and last stages' {sum(fixed.values())} layers do not suit {layers} in all.")
    if others and left % others:
        raise ValueError(f"{others} pipeline stages do not divide {left} layers. Change one of the two.")
    depths = {stage: fixed.get(stage, left // max(others, 1)) for stage in range(stages)}
    for depth in depths.values():
        if depth % chunks:
            raise ValueError(f"{chunks} virtual stages do not divide a stage's {depth} layers. Change one of the two.")
    table = [[depth // chunks] * chunks for depth in depths.values()]
    table[0][0] -= spare[0]
    table[-1][-1] -= spare[1]
    return tuple(map(tuple, table))


def expand_layout(layout: str) -> list[str]:
    """Each chunk's letters, from text such as `Et*3|(tt|)*29,m|L`."""
    bad = f"--pipeline-model-parallel-layout takes text such as 'Et*3|(tt|)*29,m|L', not {layout[:60]!r}."
    room = _LONGEST_LAYOUT

    def repeat(match: re.Match[str]) -> str:
        nonlocal room
        if (room := room - len(match[1]) * int(match[2])) < 0:
            raise ValueError(bad)
        return match[1].strip("()") * int(match[2])

    text = re.sub(r"[\s,'\"\\]", "", layout)
    for _ in ("groups", "the letters in them"):
        text = _LAYOUT_PART.sub(repeat, text) if len(text) <= _LONGEST_LAYOUT else "?"
    if not re.fullmatch(r"[EtmL|]+", text):
        raise ValueError(bad)
    return text.split("|")


def split_by_layout(chunks: list[str], layers: int, stages: int) -> Depths:
    depths = [chunk.count("t") for chunk in chunks]
    if sum(depths) != layers:
        raise ValueError(f"The pipeline's layout has {sum(depths)} layers, and the model {layers}. Change one.")
    if len(depths) % stages:
        raise ValueError(f"{stages} pipeline stages do not divide the layout's {len(depths)} chunks. Change one.")
    return tuple(tuple(depths[stage::stages]) for stage in range(stages))


def layers_of(launch: Launch, stage: int) -> list[range]:
    """For each chunk. The model runs through the first chunks of all stages, then through the second ones."""
    in_order = itertools.chain.from_iterable(zip(*launch.depths, strict=True))
    bounds = itertools.pairwise(itertools.accumulate(in_order, initial=0))
    return [range(*pair) for pair in bounds][stage :: launch.stages]


def fullest_stages(launch: Launch) -> list[int]:
    """Those that may need the most memory. A stage holds no more forwards than one before it, and the last the loss."""
    found: dict[int, list[int]] = {}
    for stage in range(launch.stages):
        chunks = [[launch.is_routed(layer) for layer in chunk] for chunk in layers_of(launch, stage)]
        counts = [chunk.count(routed) for chunk in chunks for routed in (False, True)]
        smaller = (all(own <= other for own, other in zip(counts, before, strict=True)) for before in found.values())
        if stage == launch.stages - 1 or not any(smaller):
            found[stage] = counts
    return list(found)


def held(launch: Launch, stage: int) -> list[int]:
    """The chunks of the forwards that a stage holds at its fullest under 1F1B, interleaved if it has several chunks."""
    depths, stages = launch.depths[stage], launch.stages
    chunks, after = len(depths), stages - 1 - stage
    # The schedule takes a group of micro-batches through one chunk, and then through the next.
    group = (chunks > 1 and launch.micro_batch_group) or stages
    warm_up = after if chunks == 1 else 2 * after + (chunks - 1) * group
    micro_batches = min(launch.micro_batches or 4 * group, 4 * group)
    groups = [min(group, micro_batches - start) for start in range(0, micro_batches, group)]
    forwards = [chunk for size in groups for chunk in range(chunks) for _ in range(size)]
    counts, best = [0] * chunks, (False, -1, [0])
    for number, chunk in enumerate(forwards):
        counts[chunk] += 1
        has_loss = not after and counts[-1] > 0
        layers = sum(count * depth for count, depth in zip(counts, depths, strict=True))
        if (has_loss, layers) > best[:2]:
            best = has_loss, layers, list(counts)
        if number >= warm_up:
            counts[chunks - 1 - forwards[number - warm_up]] -= 1
    return [chunk for chunk, count in enumerate(best[2]) for _ in range(count)]
