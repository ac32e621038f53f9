"""The batch that a Transformers model is traced on: all that it reads, at sizes that are stated."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ckpt.models import hub_images, limits
from ckpt.models.hub import HubModel

_DEFAULT_SEQ = 2048
_AUDIO = ("input_features", "input_values")
_SECONDS, _FRAMES_A_SECOND, _SAMPLES_A_SECOND = 30, 100, 16_000
_SMALLEST_SIDE = 28


class InputSizes(NamedTuple):
    """As the user gave them."""

    seq: int | None = None
    decoder_seq: int | None = None
    image_side: int | None = None
    images: int | None = None  # in each sequence


class Inputs:
    def __init__(self, hub: HubModel, sizes: InputSizes) -> None:
        self.hub, self.sizes = hub, sizes
        self.assumptions: list[str] = []
        self.unmodelled: list[str] = []
        names = hub_images.arguments_of(hub)
        self.classifies_images = hub.head == "ImageClassification"
        self.audio = hub.base.main_input_name if hub.base.main_input_name in _AUDIO else None
        self.has_decoder = bool(getattr(hub.config, "is_encoder_decoder", False)) and "decoder_input_ids" in names
        self.reads_text = "input_ids" in names and self.audio is None
        has_tower = getattr(hub.config, "vision_config", True) is not None  # some classes also serve text alone
        sees = has_tower and (hub.head == "ImageTextToText" or "pixel_values" in names)
        if sizes.decoder_seq and not self.has_decoder:
            raise ValueError(f"{hub.name} has no encoder and decoder. Drop --decoder-seq-length, and use --seq-length.")
        if (sizes.image_side or sizes.images) and not sees:
            raise ValueError(f"{hub.name} reads no images. Drop --image-size and --images.")
        self.images = (1 if sizes.images is None else sizes.images) if sees and not self.classifies_images else 0
        self.image = self._find_image() if self.images else None
        # These say which tokens are an image's. A model may need them for text alone too.
        self.image_marks = [name for name in names if name.endswith("token_type_ids")] if sees else []
        if sees and sizes.images == 0:
            self.assumptions.append(
                "With no images the vision tower is unused, and has no gradients or optimizer state."
            )
        if self.audio is None and not names.isdisjoint(_AUDIO) and getattr(hub.config, "audio_config", True):
            self.unmodelled.append("audio (its encoder is taken as unused)")

    @property
    def default_seq(self) -> int:
        usual = min(self.hub.positions or _DEFAULT_SEQ, _DEFAULT_SEQ)
        return usual if self.least_seq <= usual else self.least_seq + usual

    @property
    def least_seq(self) -> int:
        return 1 if self.image is None else self._room_for(self.image)

    def describe(self, batch: int, seq: int) -> str:
        if self.classifies_images:
            return f"batch {batch}, images of {' x '.join(map(str, self._sides()))}"
        parts = [f"batch {batch}" + f" x {seq}" * (self.reads_text or not self.has_decoder)]
        if self.audio is not None:
            unit = "samples" if self.audio == "input_values" else "frames"
            parts.append(f"{max(self._audio_shape())} {unit} of audio")
        if self.image is not None:
            tokens = f" ({self.image.tokens} tokens each)" if self.image.tokens else ""
            parts.append(
                f"{self.images} image{'s' * (self.images > 1)} of {self.image.side} x {self.image.side}{tokens}"
            )
        if self.has_decoder:
            parts.append(f"{self.sizes.decoder_seq or seq} decoder tokens")
        return ", ".join(parts)

    def batch(self, batch: int, seq: int) -> dict[str, Tensor]:
        hub, labelled = self.hub, self.sizes.decoder_seq or seq
        depth, heads = (getattr(hub.text, key, 1) for key in ("num_hidden_layers", "num_attention_heads"))
        depth, heads = (count if type(count) is int else 1 for count in (depth, heads))
        limits.require_traceable(depth, heads, batch, max(seq, labelled))
        one_label = hub.head in ("ImageClassification", "SequenceClassification")
        inputs = {"labels": torch.zeros((batch,) if one_label else (batch, labelled), dtype=torch.int64)}
        if self.classifies_images:
            shape = batch, getattr(hub.config, "num_channels", 3), *self._sides()
            return inputs | {"pixel_values": torch.empty(shape, dtype=hub.dtype, device="meta")}
        for flag, length in (("--seq-length", seq * self.reads_text), ("--decoder-seq-length", labelled)):
            if length > (most := hub.learned_positions or length):
                raise ValueError(f"{hub.name} has learned positions for {most} tokens, not {length}. Lower {flag}.")
        if self.audio is not None:
            return inputs | {self.audio: torch.empty(batch, *self._audio_shape(), dtype=hub.dtype, device="meta")}
        # No special token, so that nothing is taken for padding or an image.
        inputs["input_ids"] = torch.tensor(getattr(hub.text, "vocab_size", 2) // 2).expand(batch, seq).clone()
        if self.image is None:
            return inputs | {name: torch.zeros_like(inputs["input_ids"]) for name in self.image_marks}
        if seq < self.least_seq:
            raise ValueError(
                f"The images take {self.images * self.image.tokens} tokens, which --seq-length {seq} must include. "
                f"Give --seq-length {self.least_seq} or more."
            )
        return hub_images.with_images(hub, inputs, self.image, self.images)

    def _room_for(self, image: hub_images.Image) -> int:
        return self.images * (image.tokens + 1) + 1 if image.tokens else 1

    def _find_image(self) -> hub_images.Image | None:
        hub, asked, usual = self.hub, self.sizes.image_side, hub_images.usual_side(self.hub)
        image = hub_images.find(hub, asked or usual)
        if image is None and asked and asked != usual and hub_images.find(hub, usual):
            raise ValueError(f"{hub.name} takes no image of {asked} pixels. Use --image-size {usual}.")
        if image is None:
            self.unmodelled.append("this model's images (its vision tower is taken as unused)")
        if image is None or asked:
            return image
        smaller: hub_images.Image | None = image
        while smaller and self._room_for(smaller) > (self.sizes.seq or limits.TOKENS) and usual > _SMALLEST_SIDE:
            smaller = hub_images.find(hub, usual := usual // 2)
        image = smaller or image
        self.assumptions.append(
            f"Each sequence is taken to have {self.images} image{'s' * (self.images > 1)} of {image.side} x "
            f"{image.side} pixels. Set --image-size and --images, or --images 0 for text alone."
        )
        return image

    def _sides(self) -> tuple[int, ...]:
        side = self.sizes.image_side or getattr(self.hub.config, "image_size", 224)
        return (side, side) if isinstance(side, int) else tuple(side)

    def _audio_shape(self) -> tuple[int, ...]:
        """An encoder with a table of positions takes twice as many frames, by channel. Others take any number."""
        config = self.hub.config
        if self.audio == "input_values":
            return (_SECONDS * _SAMPLES_A_SECOND,)
        if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
            return config.num_mel_bins, 2 * config.max_source_positions
        encoder = getattr(config, "encoder_config", config)
        names = "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim"
        return _SECONDS * _FRAMES_A_SECOND, next((getattr(encoder, n) for n in names if hasattr(encoder, n)), 80)
