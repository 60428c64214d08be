"""On torch's meta device, which has no data, a tensor that was left on the CPU is an error, as it is on a GPU."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cgnc.classes import imagenet
from cgnc.classifiers.classifier import Classifier
from cgnc.classifiers.loading import ModelSpec
from cgnc.generators.fast import TileBank
from cgnc.training.loop import Training
from cgnc.training.recipe import PRESETS, Budget
from cgnc.training.team import Team
from tests.support import RESNET, batch
from tests.untrained import fresh

META = torch.device("meta")
_MAY_MIX = ("aten.copy_", "aten._to_copy", "aten.index.", "aten.index_put")


class OneDevice(TorchDispatchMode):
    """Many of meta's kernels do not check this themselves. Reading a value, which makes a GPU wait, fails anyway."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        devices = {one.device for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor) and one.ndim}
        assert len(devices) < 2 or str(function).startswith(_MAY_MIX), function
        return function(*args, **kwargs or {})


@pytest.fixture
def surrogate(monkeypatch):
    monkeypatch.setattr("cgnc.training.loop.autocast", lambda _: nullcontext())
    adam = torch.optim.AdamW
    monkeypatch.setattr(torch.optim, "AdamW", lambda *given, fused, **options: adam(*given, **options))
    return Classifier(ModelSpec(RESNET, size=32)).tuned(low_precision=False, device=META)


@pytest.mark.parametrize("name", ["fast", "paper"])
def test_a_step_keeps_to_its_device_and_never_waits_for_it(surrogate, name):
    training = Training(fresh(name), [surrogate], replace(PRESETS[name].train, batch=2), Budget(steps=9))
    children = (fresh(name).child(imagenet().target(target)) for target in (426, 952))
    team = Team(
        [Training(one, [surrogate], replace(PRESETS[name].finetune, batch=2), Budget(steps=9)) for one in children]
    )
    with OneDevice():
        assert {loop.step(batch(2, 32)).device for loop in (training, team)} == {META}


def test_drawing_keeps_to_its_device(monkeypatch):
    monkeypatch.setattr(TileBank, "placed", TileBank.forward)  # It reads where a tile lies, once for each.
    network = fresh("fast").to(META).network.frozen()
    with OneDevice(), torch.no_grad():
        prepared = network.prepare(torch.empty(2, 3, 32, 32, device=META))
        assert network.draw(prepared, torch.zeros(2, dtype=torch.long), seeds=["a", "b"]).shape == (2, 3, 32, 32)
