"""Models as people have them: from `transformers`, ONNX and torch.export, and live."""

import json

import onnx
import pytest
import timm
import torch
import transformers
from PIL import Image
from torchvision.transforms import v2

from cgnc.classes import imagenet
from cgnc.classifiers.class_map import OUTSIDE
from cgnc.classifiers.detector import open_model, vanished
from cgnc.classifiers.loading import ModelSpec
from cgnc.errors import InputError, extra
from pipeline.io import live_models
from pipeline.models.names import resolve
from tests.support import RESNET, batch, write

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
EXAMPLE = (torch.zeros(2, 3, 224, 224),)


def opened(name):
    return open_model(resolve(str(name))).tuned(low_precision=False)


def answers(model):
    scores = model.score(batch(5, 224), torch.arange(5))
    return scores.prediction.tolist(), pytest.approx(scores.target_probability.tolist(), rel=2e-3)


def test_one_network_gives_the_same_answers_in_every_form(tmp_path):
    network = timm.create_model(RESNET, pretrained=True).eval()
    normalising = torch.nn.Sequential(v2.Normalize(MEAN, STD), network).eval()
    torch.onnx.export(network, EXAMPLE, tmp_path / "fixed.onnx", verbose=False)
    torch.export.save(torch.export.export(network, EXAMPLE), tmp_path / "fixed.pt2")
    free = torch.export.export(network, EXAMPLE, dynamic_shapes=({0: torch.export.Dim("n", min=2, max=3)},))
    torch.export.save(free, tmp_path / "free.pt2")
    described = onnx.load(tmp_path / "fixed.onnx")
    onnx.helper.set_model_props(described, {"mean": json.dumps(MEAN), "std": json.dumps(STD)})
    onnx.save(described, tmp_path / "described.onnx")
    files = [
        write(tmp_path / f"{name}.toml", f'model = "{name}"\nmean = {MEAN}\nstd = {STD}')
        for name in ("fixed.onnx", "fixed.pt2", "free.pt2")
    ]
    predictions, chances = answers(opened(RESNET))
    before = {key: value.clone() for key, value in network.state_dict().items()}
    for name in [*files, tmp_path / "described.onnx", *live_models.named([network, normalising])]:
        own = answers(opened(name))
        assert own[0] == predictions and own[1].expected == chances, name
    assert all(torch.equal(value, before[key]) for key, value in network.state_dict().items())

    open_model(resolve(str(files[1]))).tuned(low_precision=True).require_gradients()
    with pytest.raises(InputError, match="no finite gradient"):
        opened(files[0]).require_gradients()


class ChannelsLast(torch.nn.Module):
    def forward(self, images):
        return images.mean((1, 2))


def test_an_exported_graph_states_its_sides_and_where_its_channels_are(tmp_path):
    torch.export.save(torch.export.export(ChannelsLast(), (torch.zeros(1, 24, 32, 3),)), tmp_path / "colours.pt2")
    with pytest.raises(InputError, match="does not name its classes"):
        opened(tmp_path / "colours.pt2")
    model = opened(write(tmp_path / "colours.toml", 'model = "colours.pt2"\nclasses = ["red", "green", "blue"]'))
    flat = (255 * torch.eye(3, dtype=torch.uint8))[:, :, None, None].expand(3, 3, 40, 40)
    assert (model.shape, model.score(flat).prediction.tolist()) == ((24, 32), [0, 1, 2])


def test_a_file_that_cannot_give_true_answers_is_refused_with_the_cause(tmp_path):
    training = timm.create_model("test_resnet").train()
    torch.export.save(torch.export.export(training, EXAMPLE), tmp_path / "training.pt2")
    write(tmp_path / "broken.onnx", "<html>")
    for name, cause in {
        "training.pt2": "training mode",
        "broken.onnx": "cannot be loaded",
        "no.pt2": "no file",
    }.items():
        with pytest.raises(InputError, match=cause):
            opened(tmp_path / name)
    with pytest.raises(InputError, match=r"cgnc\[onnx\].*pip install .* no_such_library"):
        extra("no_such_library", "onnx")


@pytest.mark.parametrize(
    "processor",
    [
        lambda: transformers.ViTImageProcessor(size={"height": 48, "width": 48}, image_mean=MEAN, image_std=STD),
        lambda: transformers.ViTImageProcessor(size={"height": 48, "width": 48}, do_normalize=False),
        lambda: transformers.MobileViTImageProcessor(size={"shortest_edge": 48}, crop_size=48),  # Blue comes first.
    ],
)
def test_a_transformers_model_gets_what_its_own_processor_would_give_it(processor, tmp_path):
    torch.manual_seed(0)
    labels = {0: "cat", 1: "dog", 2: "owl"}
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label=labels)
    network, processor = transformers.ResNetForImageClassification(config).eval(), processor()
    for part in (network, processor):
        part.save_pretrained(tmp_path / "mine")
    model, images = opened(f"transformers:{tmp_path}/mine"), batch(4, 48)
    expected = network(
        **processor([Image.fromarray(one.permute(1, 2, 0).numpy()) for one in images], return_tensors="pt")
    )
    assert (model.name, model.classes.names) == ("transformers:mine", ("cat", "dog", "owl"))
    torch.testing.assert_close(model(images / 255), expected.logits, rtol=1e-3, atol=1e-4)
    model.require_gradients()


def test_a_detection_has_vanished_unless_its_class_is_still_at_its_place():
    clean = torch.tensor([[1, 0, 0, 0.5, 0.5], [2, 0.5, 0.5, 1, 1], [1, 0.6, 0, 1, 0.4]])
    attacked = torch.tensor([[1, 0.05, 0, 0.5, 0.5], [3, 0.5, 0.5, 1, 1], [1, 0, 0.6, 0.4, 1]])
    assert [vanished(clean, one) for one in (clean, attacked, clean[:0])] == [0, 2, 3]
    assert vanished(clean[:0], attacked) == 0


@pytest.mark.slow
def test_detr_finds_what_the_library_finds_and_takes_a_cat_for_any_of_imagenets():
    name = "facebook/detr-resnet-50"
    detector = open_model(ModelSpec(f"transformers:{name}", size=320), imagenet()).tuned(low_precision=False)
    images, targets = batch(2, 320)[[1, 1, 0]], torch.tensor([*imagenet().select("tabby,zebra,Persian cat")])
    scores = detector.score(images, targets)
    assert scores.prediction.tolist() == [targets[0], OUTSIDE, OUTSIDE]
    assert (detector.lead(images / 255, targets) > 0).tolist() == [True, False, False]
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    outputs = detector.network.model(**processor(images, do_resize=False, return_tensors="pt"))
    for ours, theirs in zip(scores.detections, processor.post_process_object_detection(outputs)):
        torch.testing.assert_close(ours, torch.cat([theirs["labels"][:, None], theirs["boxes"]], 1), atol=1e-3, rtol=0)
