"""What can be checked of other machines on this one."""

import runpy
from dataclasses import replace

import pytest
import torch

import pipeline
from cgnc.classifiers.classifier import Classifier
from cgnc.classifiers.loading import ModelSpec
from cgnc.errors import InputError
from cgnc.self_test import self_test
from pipeline.runtime import connection, embedded, environments
from tests.support import RESNET, write

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")


@no_gpu
def test_device_cuda_is_refused_before_ray_starts(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(connection.Connection, "start", lambda _: pytest.fail("Ray was started"))
    with pytest.raises(InputError, match=r"--device cuda needs a GPU, and torch"):
        pipeline.generate(
            inputs / "shards", tmp_path, generator=inputs / "child.safetensors", victims="none", device="cuda"
        )


@no_gpu
def test_a_mac_gets_its_own_loopback_and_no_gpu_and_windows_is_refused(monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    on_a_mac = runpy.run_path(embedded.__file__) | runpy.run_path(environments.__file__)
    assert on_a_mac["ONE_MACHINE"]["GLOO_SOCKET_IFNAME"] == "lo0" and on_a_mac["_gpus"]() == 0
    assert not on_a_mac["FORKS_WORKERS"]
    monkeypatch.setattr("sys.platform", "win32")
    with pytest.raises(InputError, match="train does not run on Windows"):
        pipeline.train("photos", "out")


def test_the_self_test_passes_a_tuned_model_and_catches_wrong_samples_and_wrong_gradients():
    spec = ModelSpec(RESNET, size=64)
    reference, tuned = (self_test(one, 64, False) for one in (Classifier(spec), Classifier(spec).tuned(True)))
    assert tuned.faults(reference) == []
    wrong = replace(tuned, samples=tuned.samples.roll(1, 3), gradient=tuned.gradient.roll(1000))
    assert [fault.split()[0] for fault in wrong.faults(reference)] == ["only", "its"]


def test_doctor_finds_nothing_to_fix_here_and_leaves_no_file(embedded, bucket, tmp_path):
    small = write(tmp_path / "small.toml", f'model = "{RESNET}"\nsize = 32')
    found = pipeline.doctor(out=bucket, surrogate=str(small))
    (node,) = (own for kind, own in found["nodes"].items() if kind != "versions")
    assert found["faults"] == [] and node["views a second"] > 0 < node["samples a second"]
    assert pipeline.io.storage.names(f"{bucket}/.cgnc") == []
