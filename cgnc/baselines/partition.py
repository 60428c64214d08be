"""C-GSP's partition of many classes into groups of mutually dissimilar ones."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP_SIZE = 50


def partition(targets: Sequence[int], vectors: Tensor, group_size: int = GROUP_SIZE) -> list[list[int]]:
    """`vectors` has a row per target. The groups take turns to pick the class least like any that they have."""
    unit = F.normalize(vectors.float())
    similarity = unit @ unit.T
    count = -(-len(targets) // group_size)
    groups: list[list[int]] = [[] for _ in range(count)]
    closest = torch.full((count, len(targets)), -1.0)
    for turn in range(len(targets)):
        group = turn % count
        pick = int(closest[group].argmin())
        groups[group].append(targets[pick])
        closest[group] = closest[group].maximum(similarity[pick])
        closest[:, pick] = torch.inf
    return groups
