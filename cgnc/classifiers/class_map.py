"""From a model's own outputs to the job's classes."""

import torch
from torch import Tensor

from cgnc.classes import Classes
from cgnc.errors import InputError

OUTSIDE = -1
"""The prediction of a class that the class map leaves out."""


def class_map(name: str, own: Classes, job: Classes, stated: dict[str, str | int] | None) -> Tensor:
    """For each output of the model, the job's class."""
    if stated is None:
        if own != job:
            places = [index for index, theirs in enumerate(own.names) if index not in job.matches(theirs)]
            first = f" They first differ at index {places[0]}." if places and len(own) == len(job) else ""
            raise InputError(
                f"{name} has {own}, and the job has {job}.{first} They are never compared index by index: "
                "describe the model in a model file with a [class_map]."
            )
        return torch.arange(len(own))
    mapping = torch.full((len(own),), OUTSIDE)
    for theirs, ours in stated.items():
        mapping[own.find(theirs)] = job.find(ours)
    return mapping
