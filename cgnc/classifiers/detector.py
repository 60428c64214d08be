"""An object detector as a victim. It takes an image for a target when it detects that target's class in it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cgnc.classes import DATA, Classes, comparable
from cgnc.classifiers.class_map import OUTSIDE
from cgnc.classifiers.classifier import Classifier, Scores
from cgnc.classifiers.hugging_face import Detecting
from cgnc.classifiers.loading import ModelSpec, Network, load_model
from cgnc.devices import upload
from cgnc.errors import InputError

_LEAST_OVERLAP = 0.5
"""Two boxes of one class are the same detection from this intersection over union."""


class Detector(Classifier):
    """A detection is a box with a confidence of over a half, as in the `transformers` library.

    Several of the job's classes may stand for one of the detector's: any of ImageNet's birds is a "bird".
    """

    is_detector = True

    def __init__(self, network: Network, spec: ModelSpec, stated: ModelSpec, classes: Classes | None) -> None:
        self._set_up(network, spec, replace(stated, class_map=None), None)
        self.classes = classes or self.own_classes
        self.own_class = _own_class_of_each(self.name, self.own_classes, self.classes, stated.class_map)

    @property
    def reaches(self) -> frozenset[int]:
        return frozenset(torch.nonzero(self.own_class != OUTSIDE)[:, 0].tolist())

    def batch_size(self, images: Tensor) -> int:
        return super().batch_size(images) if self.device.type == "cuda" else 1

    def lead(self, images: Tensor, targets: Tensor) -> Tensor:
        return self._logits(images).gather(1, upload(self.own_class, self.device)[targets][:, None])[:, 0]

    @torch.no_grad()
    def score(self, images: Tensor, targets: Tensor | None = None, names: Sequence[str] = ()) -> Scores:
        """Its prediction is the target where that is detected, and `OUTSIDE` otherwise."""
        from torchvision.ops import box_convert

        network: Any = self.network

        def answer(batch: Tensor) -> Tensor:
            return torch.cat(network.boxes(self._prepared(upload(batch, self.device) / 255)), 2).cpu()

        answers = self._answers(images, names, answer)
        odds, boxes = answers[..., :-4], box_convert(answers[..., -4:], "cxcywh", "xyxy")
        found = [torch.nonzero(one > 0) for one in odds]
        detections = [torch.cat([own[:, 1:], box[own[:, 0]]], 1) for own, box in zip(found, boxes)]
        if targets is None:
            return Scores(torch.full((len(images),), OUTSIDE), None, None, detections)
        best = odds.amax(1).gather(1, self.own_class[targets].clamp(min=0)[:, None])[:, 0]
        return Scores(self.predictions(detections, targets), best.sigmoid(), None, detections)

    def predictions(self, detections: Sequence[Tensor], targets: Tensor) -> Tensor:
        seen = [bool((one[:, 0] == own).any()) for one, own in zip(detections, self.own_class[targets])]
        return targets.where(torch.tensor(seen), OUTSIDE)


def vanished(clean: Tensor, attacked: Tensor) -> int:
    """How many of the clean photo's detections have none of their class at their place in the attacked one."""
    from torchvision.ops import box_iou

    same = (box_iou(clean[:, 1:], attacked[:, 1:]) >= _LEAST_OVERLAP) & (clean[:, :1] == attacked[:, 0])
    return int((~same.any(1)).sum())


def open_model(spec: ModelSpec, classes: Classes | None = None) -> Classifier:
    """A `Classifier`, or a `Detector` where the model turns out to be one."""
    network, own = load_model(spec, classes)
    if isinstance(network, Detecting):
        return Detector(network, own, spec, classes)
    return Classifier(spec, classes, (network, own))


def _own_class_of_each(name: str, own: Classes, job: Classes, stated: dict[str, str | int] | None) -> Tensor:
    """For each class of the job, the detector's class. A stated map is used alone."""
    mapping = torch.full((len(job),), OUTSIDE)
    for theirs, ours in (stated or {}).items():
        mapping[list(job.select(ours))] = own.find(theirs)
    if stated is None:
        known = _coco_classes() if job.is_imagenet else {}
        for index, theirs in enumerate(own.names):
            mapping[known.get(comparable(theirs), []) if job.is_imagenet else job.matches(theirs)] = index
    if (mapping == OUTSIDE).all():
        raise InputError(f"{name} detects {own}, and none is among {job}. Give it a model file with a [class_map].")
    return mapping


def _coco_classes() -> dict[str, list[int]]:
    """For each class of COCO, those of ImageNet that are a kind of it, or that look just like it."""
    rows = (line.split("\t") for line in (DATA / "coco_classes.tsv").read_text("utf-8").splitlines())
    spans = {name: [[*map(int, span.split("-"))] for span in indices.split()] for name, indices in rows}
    return {name: [index for span in own for index in range(span[0], span[-1] + 1)] for name, own in spans.items()}
