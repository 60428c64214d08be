"""Image classifiers and object detectors of the `transformers` library."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from cgnc.errors import InputError, extra
from cgnc.hub import cached_first

PREFIX = "transformers:"
_FLAT_COLOURS = [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)]


class Classifying(nn.Module):
    """It has the attributes by which any network describes itself, with the values of its processor."""

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__()
        self.model = model
        self.class_names = [model.config.id2label[index] for index in range(model.config.num_labels)]
        # Processors have many settings, under many names. What they make of flat colours shows the sum of them.
        photos = [Image.new("RGB", (224, 224), colour) for colour in _FLAT_COLOURS]
        made = processor(images=photos, return_tensors="pt")["pixel_values"].double()
        self.input_size = tuple(made.shape[2:])
        black, *colours = made[:, :, made.shape[2] // 2, made.shape[3] // 2]
        gains, order = (torch.stack(colours) - black).max(1)
        self.std, self.mean = (
            [round(value, 6) for value in one.tolist()] for one in (1 / gains, -black[order] / gains)
        )
        self.is_bgr = order.tolist() == [2, 1, 0]
        is_bicubic = getattr(processor, "resample", None) == Image.Resampling.BICUBIC
        self.interpolation = "bicubic" if is_bicubic else "bilinear"

    def outputs(self, images: Tensor) -> Any:
        return self.model(pixel_values=images.flip(1) if self.is_bgr else images)

    def forward(self, images: Tensor) -> Tensor:
        return self.outputs(images).logits


class Detecting(Classifying):
    """For a detector of DETR's family, which answers with a fixed number of boxes."""

    def boxes(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each box's log odds for each class, [N, boxes, classes], and its centre and sides, [N, boxes, 4]."""
        outputs = self.outputs(images)
        logits, count = outputs.logits.float(), len(self.class_names)
        if logits.shape[2] > count:  # A softmax over the classes and "no object". Others have a sigmoid for each.
            chances = logits.log_softmax(2)[..., :count].clamp(max=-1e-7)
            logits = chances - (-chances.expm1()).log()
        return logits, outputs.pred_boxes.float()

    def forward(self, images: Tensor) -> Tensor:
        """The log odds of each class's best box."""
        return self.boxes(images)[0].amax(1)


def load_transformers(name: str) -> Classifying:
    source, library = name.removeprefix(PREFIX), extra("transformers", "transformers")
    with _quiet(library):
        config = cached_first(lambda: library.AutoConfig.from_pretrained(source, trust_remote_code=False))
        kind = (config.architectures or [""])[0]
        if "ForImageClassification" not in kind and not kind.endswith("ForObjectDetection"):
            raise InputError(f"{name} is a {kind or 'bare network'}, and not an image classifier or a detector.")
        # The exact class, since the library's own choice may have a head that these weights lack.
        model, report = cached_first(
            lambda: getattr(library, kind).from_pretrained(source, dtype=torch.float32, output_loading_info=True)
        )
        processor = cached_first(lambda: library.AutoImageProcessor.from_pretrained(source, trust_remote_code=False))
    if missing := report["missing_keys"]:
        raise InputError(f"{name} has no weights for {min(missing)}, which would be random.")
    return (Detecting if kind.endswith("ForObjectDetection") else Classifying)(model, processor)


@contextmanager
def _quiet(library: Any) -> Iterator[None]:
    """Every load would print a progress bar, and notes on the checkpoint's age."""
    logging = library.utils.logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
