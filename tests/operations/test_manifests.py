import re

import yaml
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
