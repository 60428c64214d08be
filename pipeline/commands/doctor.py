"""`doctor`: check an installation or a cluster with real work, and say what to fix."""

import platform
import uuid
from functools import partial
from typing import Any

import torch

from cgnc.devices import best_device, device_name, why_no_cuda
from cgnc.errors import InputError
from cgnc.self_test import Result, self_test
from pipeline.dataset.layout import versions
from pipeline.io import folders, storage
from pipeline.io.options import configure
from pipeline.models.checked import DEFAULT_SURROGATE, CheckedModel, Demands, check_surrogates
from pipeline.runtime.connection import Connection, is_embedded
from pipeline.runtime.resources import Workers
from pipeline.runtime.site import Site, require_cuda
from schemas.configs import DoctorConfig


def doctor(**options: Any) -> dict[str, Any]:
    """Returns what was found on the `nodes`, and `faults`: a sentence for each thing to fix."""
    config = configure(DoctorConfig, options)
    (model,) = check_surrogates([config.surrogate or DEFAULT_SURROGATE], Demands())
    reference = self_test(model.load_untuned(), model.side(), is_timed=False)
    found: dict[str, Any] = {"versions": (ours := _versions())}
    faults = []
    with Connection(config.address) as connection:
        connection.start()
        from pipeline.runtime import inspection

        if is_embedded() and config.device != "cpu" and torch.cuda.device_count() and (reason := why_no_cuda()):
            faults.append(f"This machine has a GPU that cannot be used: {reason}. Install a driver that fits torch.")
        nodes = inspection.nodes_to_check(config.device)
        for name, theirs in inspection.on_every_node(_versions).items():
            if isinstance(theirs, BaseException):
                faults.append(f"The node {name} cannot run cgnc: {theirs}")
            # A submitted checkout has no version of its own.
            elif other := [f"{key} {theirs[key]}" for key in ours if theirs.get(key, ours[key]) != ours[key]]:
                faults.append(f"The node {name} has {', '.join(other)}. Install the versions of the driver there.")
        site = Site(config.device, {})
        for node, node_id in {node: key for key, node in nodes.items()}.items():
            kind = f"{list(nodes.values()).count(node)} x ({node.cpus} cores, {node.gpus} GPUs)"
            answer = inspection.as_a_worker(site, node_id, node, partial(_work, model))
            if isinstance(answer, BaseException):
                found[kind] = "failed"
                faults.append(f"On {kind}: {answer}")
            else:
                device, result = answer
                speeds = {"views a second": result.views_a_second, "samples a second": result.samples_a_second}
                found[kind] = {"a worker": device} | {name: round(speed) for name, speed in speeds.items()}
                faults += [f"On {kind}, {one}. Check its driver and its torch." for one in result.faults(reference)]
            if config.out:
                faults += _check_out(storage.absolute(config.out), partial(inspection.as_a_worker, site, node_id, node))
    return {"nodes": found, "faults": [*map(storage.redacted, dict.fromkeys(faults))]}


def _versions() -> dict[str, str]:
    return {"python": ".".join(platform.python_version_tuple()[:2])} | versions()


def _work(model: CheckedModel, workers: Workers) -> tuple[str, Result]:
    torch.set_num_threads(workers.cpus)
    if workers.gpus:
        require_cuda()
    return f"{workers.cpus} cores, on {device_name(best_device())}", self_test(model.load(), model.side())


def _check_out(out: str, on_the_node: Any) -> list[str]:
    """A node writes a file, and the driver must find it."""
    url = folders.hidden(out, f"{uuid.uuid4().hex}.probe")
    try:
        storage.require_folder(out)
        if isinstance(error := on_the_node(lambda _: storage.publish(url, b"written")), BaseException):
            return [f"A node cannot write to {out}: {error}. Give the nodes credentials or rights for it."]
        if not storage.exists(url):
            on_the_node(lambda _: storage.remove(url))
            return [f"The nodes do not share {out}. Use object storage (s3://...) or a disk that every node mounts."]
        storage.remove(url)
    except (OSError, InputError) as error:
        return [f"{out} cannot be written: {error}"]
    return []
