"""Commands without Ray, for tests of logic that needs many of them. Other tests run the same commands on real Ray."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

from cgnc.errors import InputError
from pipeline.io.progress import Progress
from pipeline.runtime.resources import Node
from pipeline.training.worker import train_tasks


def _fan_out(site, items, split, start, wanted, most, progress):
    failures = []
    with ThreadPoolExecutor(1) as pool:
        worker = start(pool)
        for item in items:
            units = []
            try:
                units.extend(split(item) if split else [item])
            except InputError as error:
                failures.append(str(error))
            for unit in units:
                worker(unit)
    return failures


def _tracked(*_):
    return nullcontext(Progress())


def _launch(site, tasks, workers, is_group, progress):
    train_tasks(tasks, progress)


@contextmanager
def without_ray():
    with ExitStack() as stack:
        stack.enter_context(patch("pipeline.runtime.connection.Connection.start"))
        stack.enter_context(patch("pipeline.runtime.scaling.nodes_for", lambda *_: [Node(2, 0)]))
        stack.enter_context(patch("pipeline.runtime.site.is_embedded", lambda: True))
        stack.enter_context(patch.multiple("pipeline.runtime.trainers", _launch=_launch, tracked=_tracked))
        for command in ("generate", "evaluate"):
            stack.enter_context(patch.multiple(f"pipeline.commands.{command}", fan_out=_fan_out, tracked=_tracked))
        yield
