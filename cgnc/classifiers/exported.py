"""Models that were exported as one graph, by ONNX or by torch.export, as modules that take any batch."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from cgnc.classifiers.probe import scores_in
from cgnc.errors import InputError, extra

SUFFIXES = (".onnx", ".pt2")
_ONNX_TYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16, "tensor(double)": torch.float64}
_TRAINING_FLAGS = {"aten.batch_norm.default": 5, "aten.dropout.default": 2, "aten.dropout_.default": 2}
"""The place of the argument by which each of these operators is told that it is training."""


class Exported(nn.Module):
    """A graph fixes much of its input: the type, perhaps the sides and the batch, and where the channels are."""

    def __init__(self, name: str, shape: list[int | None], batches: tuple[int, int | None], dtype: torch.dtype) -> None:
        """`shape` has None for a side that may vary. `batches` are the fewest and the most images of one call."""
        super().__init__()
        self.name, self.batches, self.dtype = name, batches, dtype
        self.is_channels_last = len(shape) == 4 and shape[1] not in (1, 3) and shape[3] in (1, 3)
        if len(shape) != 4 or not dtype.is_floating_point:
            raise InputError(f"{name} takes {dtype} of the shape {shape}, and not a batch of float images.")
        self.in_channels, *sides = (shape[3], *shape[1:3]) if self.is_channels_last else shape[1:]
        self.input_size = None if None in sides else tuple(sides)

    def run(self, images: Tensor) -> Any:
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        images = images.permute(0, 2, 3, 1) if self.is_channels_last else images
        fewest, most = self.batches
        scores = []
        for part in images.to(self.dtype).split(most or len(images)):
            filled = torch.cat([part, *[part[:1]] * (fewest - len(part))])
            with torch.autocast(images.device.type, enabled=False):  # The graph checks its tensors' types.
                scores.append(scores_in(self.run(filled.contiguous()), len(filled), self.name)[: len(part)])
        return torch.cat(scores)


class Onnx(Exported):
    """It runs in onnxruntime, on the CPU, and has no gradients."""

    def __init__(self, path: str, name: str) -> None:
        runtime = extra("onnxruntime", "onnx")
        runtime.disable_telemetry_events()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Threads that spin between calls would take the cores from torch.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        taken = _only_input(session.get_inputs(), name)
        shape = [side if isinstance(side, int) and side > 0 else None for side in taken.shape]
        if taken.type not in _ONNX_TYPES:
            raise InputError(f"{name} takes {taken.type}, and not float images.")
        super().__init__(name, shape, (shape[0] or 1, shape[0]), _ONNX_TYPES[taken.type])
        self.session, self.input = session, taken.name
        outputs = [output.name for output in session.get_outputs()]
        self.output = "logits" if "logits" in outputs else outputs[0]
        for key, value in session.get_modelmeta().custom_metadata_map.items():
            if key in ("class_names", "mean", "std"):
                setattr(self, key, json.loads(value))
        # In place of weights that torch could hash. A large model keeps its weights in a second file.
        digest = hashlib.sha256()
        for file in (path, f"{path}.data"):
            with suppress(FileNotFoundError), open(file, "rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
        self.register_buffer("file_hash", torch.tensor(list(digest.digest()), dtype=torch.uint8))

    def run(self, images: Tensor) -> Tensor:
        (scores,) = self.session.run([self.output], {self.input: images.detach().cpu().numpy()})
        return torch.as_tensor(scores, device=images.device)


class Program(Exported):
    """A file of `torch.export.save`."""

    def __init__(self, path: str, name: str) -> None:
        program = torch.export.load(path)
        for node in program.graph.nodes:
            place = _TRAINING_FLAGS.get(str(node.target))
            if place and node.args[place] and node.args[1] != 0:  # A dropout of rate 0 does nothing.
                raise InputError(f"{name} was exported in training mode. Call `model.eval()`, and export it again.")
        inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
        example = _only_input(inputs, name).meta["val"]
        shape = [side if isinstance(side, int) else None for side in example.shape]
        batches = (shape[0] or 1, shape[0])
        if shape[0] is None:
            limits = program.range_constraints[example.shape[0].node.expr]
            batches = (int(limits.lower), int(limits.upper) if limits.upper.is_Integer else None)
        super().__init__(name, shape, batches, example.dtype)
        self.graph = program.module()
        self.keyword = next(iter((program.example_inputs or ((), {}))[1]), None)

    def train(self, mode: bool = True) -> Self:
        """The graph's mode was fixed when it was exported, and it refuses to be asked."""
        return self

    def run(self, images: Tensor) -> Any:
        return self.graph(**{self.keyword: images}) if self.keyword else self.graph(images)


def load_exported(path: str, name: str) -> Exported:
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}. An exported model must be on disk, where every worker sees it.")
    return (Onnx if path.lower().endswith(".onnx") else Program)(path, name)


def _only_input(inputs: list[Any], name: str) -> Any:
    if len(inputs) != 1:
        raise InputError(f"{name} has {len(inputs)} inputs. Export it with the images as its only one.")
    return inputs[0]
