"""CLIP as a classifier: an image's class is the one whose prompt it is closest to."""

from typing import Any

import torch
from torch import Tensor, nn

from cgnc import text


class ZeroShot(nn.Module):
    prompts: Tensor

    def __init__(self, name: str, prompts: list[str]) -> None:
        super().__init__()
        clip: Any = text.open_clip_model(name)
        embeddings = text.embed(prompts) if name == text.CLIP else text.encode(prompts, name)
        self.visual = clip.visual
        self.register_buffer("prompts", embeddings * torch.exp(clip.logit_scale.detach()))

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.normalize(self.visual(images)) @ self.prompts.T
