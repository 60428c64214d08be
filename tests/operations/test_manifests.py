import re

import botocore.session
import kubernetes_validate
import yaml
from botocore.validate import validate_parameters
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import fillout_defaults, validate_config

from tests.support import ROOT

FOLDER = ROOT / "jobs/cluster"


def shapes(config):
    return {
        (group["resources"]["CPU"] > 0, group["resources"].get("GPU", 0))
        for group in config["available_node_types"].values()
    }


def test_rays_own_checks_accept_both_manifests_as_a_head_a_cpu_and_a_gpu_group():
    launcher = fillout_defaults(yaml.safe_load((FOLDER / "ray-up.yaml").read_text()))
    resource = yaml.safe_load((FOLDER / "kuberay.yaml").read_text())
    resource["metadata"]["namespace"] = "default"
    for config in (launcher, _derive_autoscaling_config_from_ray_cr(resource)):
        validate_config(config)
        assert shapes(config) == {(False, 0), (True, 0), (True, 1)}
    assert f"ray=={resource['spec']['rayVersion']}" in (FOLDER / "Dockerfile").read_text()


def test_the_image_copies_every_package():
    copied = {
        name
        for line in re.findall(r"^COPY (.*) /src", (FOLDER / "Dockerfile").read_text(), re.M)
        for name in line.split()
    }
    assert copied >= {"cgnc", "schemas", "pipeline", "jobs"} and all((ROOT / name).exists() for name in copied)


def test_the_manifests_have_a_token_a_driver_and_gpus_in_view():
    spec = yaml.safe_load((FOLDER / "kuberay.yaml").read_text())["spec"]
    assert (spec["authOptions"], spec["autoscalerOptions"]["version"]) == ({"mode": "token"}, "v2")
    assert "NVIDIA_VISIBLE_DEVICES=all" in (FOLDER / "Dockerfile").read_text()
    for group in [spec["headGroupSpec"], *spec["workerGroupSpecs"]]:
        kubernetes_validate.validate({"apiVersion": "v1", "kind": "Pod"} | group["template"], "1.37", strict=True)
        (container,) = group["template"]["spec"]["containers"]
        is_hidden = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in container.get("env", ())
        assert is_hidden != ("nvidia.com/gpu" in container["resources"]["limits"])
    launch = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for group in yaml.safe_load((FOLDER / "ray-up.yaml").read_text())["available_node_types"].values():
        validate_parameters(group["node_config"] | {"MinCount": 1, "MaxCount": 1}, launch)
        assert "nvidia-driver" in group["node_config"]["ImageId"]
