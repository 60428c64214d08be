"""Train tasks on one worker, with checkpoints on storage."""

import itertools
import json
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import safetensors.torch
import torch

from cgnc.classifiers.classifier import Classifier
from cgnc.devices import batch_size, best_device
from cgnc.errors import InputError, JobError
from cgnc.generators.generator import Generator
from cgnc.training.hardening import Hardening
from cgnc.training.loop import Training, success
from cgnc.training.losses import Loss
from cgnc.training.steps import Diverged, Loop
from cgnc.training.team import Team
from pipeline.dataset.layout import Dataset
from pipeline.dataset.pairs import StoredPairs
from pipeline.io import storage
from pipeline.io.progress import Progress, log_error
from pipeline.models.checked import CheckedModel
from pipeline.sources.class_photos import photos_of_classes
from pipeline.sources.labels import Labelling
from pipeline.sources.stream import Photos
from pipeline.training.tasks import AnyTask, HardeningTask, Setup, Task

_CHECKPOINT_SHARE = 0.03
"""Checkpoints are spaced so that they take at most this share of the time."""


def train_tasks(tasks: Sequence[AnyTask], progress: Progress, rank: int = 0, workers: int = 1) -> None:
    """`rank` and `workers` are those of the process group that shares each batch."""
    for setup, own in itertools.groupby(tasks, lambda task: task.setup):
        trainer = _Trainer(setup, progress, rank, workers)
        for team in itertools.batched(own, _team_size(tasks[0]) if workers == 1 else 1):
            if len(team) > 1:
                try:
                    trainer.finish_together(team)
                except Exception as error:  # They go on one by one, which finds the one that is at fault.
                    log_error(progress, error)
            for task in team:
                _finish_alone(trainer, task)


def _team_size(task: AnyTask) -> int:
    """How many classes to fine-tune in one pass of the surrogates. On a CPU, one has enough images."""
    if not isinstance(task, Task) or not task.can_join_team:
        return 1
    return max(1, batch_size(best_device(), task.setup.size**2, on_cpu=1) // task.trials[0].recipe.batch)


def _finish_alone(trainer: _Trainer, task: AnyTask) -> None:
    is_group = trainer.workers > 1
    try:
        # In a group, every rank must take part even if another job has just finished the task.
        if is_group or not storage.exists(task.result):
            trainer.finish(task) if isinstance(task, Task) else trainer.harden(task)
    except Exception as error:
        message = log_error(trainer.progress, error)
        # A lost rank shows as an error in the others. That and a storage fault are worth another start.
        is_bad_luck = storage.is_transient(error) or (is_group and not isinstance(error, InputError | JobError))
        if not is_bad_luck:
            trainer.progress.failures({task.name: message})
        if is_bad_luck or is_group:  # Ray then stops the other ranks, which would wait for this one.
            raise


class _LoadedOnUse(Sequence[Classifier]):
    """The first stage takes only the first surrogate, and a short run has no second stage."""

    def __init__(self, models: list[CheckedModel]) -> None:
        self._loaders = [cache(model.load) for model in models]

    def __len__(self) -> int:
        return len(self._loaders)

    def __getitem__(self, number: Any) -> Any:
        return self._loaders[number]()


class _Member(NamedTuple):
    """A loop with a checkpoint of its own."""

    loop: Loop
    task: AnyTask
    trial: int


def _resume(loop: Loop, checkpoint: str) -> None:
    if storage.exists(checkpoint):
        with storage.on_disk(checkpoint) as file:
            loop.resume(file, storage.redacted(checkpoint))


class _Trainer:
    def __init__(self, setup: Setup, progress: Progress, rank: int, workers: int) -> None:
        self.setup, self.progress, self.rank, self.workers = setup, progress, rank, workers

    @cached_property
    def surrogates(self) -> Sequence[Classifier]:
        return _LoadedOnUse(self.setup.surrogates)

    @cached_property
    def judge(self) -> Classifier | None:
        return self.setup.judge.load() if self.setup.judge else None

    @cached_property
    def photos(self) -> Photos:
        return Photos(self.setup.survey)

    def finish(self, task: Task) -> None:
        trained = []
        for trial in range(len(task.trials)):
            self._run(training := self._training(task, trial), [_Member(training, task, trial)])
            trained.append(training.generator)
        if self.rank == 0:
            self._publish(task, trained)

    def finish_together(self, tasks: Sequence[AnyTask]) -> None:
        """Those whose checkpoints are at the same step form a team."""
        teams: dict[object, list[tuple[Training, Task]]] = defaultdict(list)
        for task in tasks:
            if isinstance(task, Task) and not storage.exists(task.result):
                training = self._training(task, 0)
                teams[training.state.step, task.steps_before, task.budget].append((training, task))
        for team in teams.values():
            self._run(Team([training for training, _ in team]), [_Member(*one, 0) for one in team])
            for training, task in team:
                self._publish(task, [training.generator])

    def _publish(self, task: Task, trained: list[Generator]) -> None:
        best, choice = 0, {}
        if self.judge and self.photos.held_out is not None:
            scores = [success(generator, self.photos.held_out, self.judge) for generator in trained]
            by_ratio = {str(trial.recipe.mask_ratio): score for trial, score in zip(task.trials, scores)}
            best, choice = scores.index(max(scores)), {"auto": {"judge": self.judge.name, "success": by_ratio}}
        generator = trained[best]
        recipe = generator.description.recipe | choice | asdict(task.budget) | asdict(task.trials[best].recipe)
        generator.description = replace(
            generator.description, recipe=recipe, history=task.whole_curve(generator.description.history)
        )
        # A dataset may already be made of another job's result, so that is never replaced.
        storage.publish(task.result, generator.to_bytes(), replace=False)
        for checkpoint in task.checkpoints:
            storage.remove(checkpoint)

    def harden(self, task: HardeningTask) -> None:
        model, seed = self.setup.surrogates[0].load_untuned(), self.setup.seed
        pairs = StoredPairs(Dataset.open(task.dataset), f"{seed} {self.rank}") if task.dataset else None
        others = [open_generator() for open_generator in task.others]
        hardening = Hardening(
            model, task.rival(), task.recipe, task.budget, others, pairs, seed, self.rank, self.workers
        )
        _resume(hardening, task.checkpoints[0])
        self._run(hardening, [_Member(hardening, task, 0)])
        if self.rank == 0:
            storage.publish(task.result, safetensors.torch.save(hardening.weights()), replace=False)
            storage.remove(task.checkpoints[0])

    def _training(self, task: Task, trial: int) -> Training:
        """From its checkpoint, if it has one."""
        recipe, generator, seed = task.trials[trial].recipe, task.start(), self.setup.seed + task.steps_before
        loss = self._distribution_loss(generator) if recipe.loss == "distribution" else None
        training = Training(
            generator, self.surrogates, recipe, task.budget, seed, self.rank, self.workers, loss, task.later
        )
        _resume(training, task.checkpoints[trial])
        return training

    def _run(self, loop: Loop, members: list[_Member]) -> None:
        """`loop` is the only member's own, or their team's."""
        (_, task, trial), pause = members[0], self.setup.checkpoint_seconds
        batches = self.photos.batches(
            loop.batch, loop.rows, task.steps_before + loop.state.step, torch.get_num_threads()
        )
        next_save, points, unreadable = time.monotonic() + pause, len(loop.state.history), 0
        try:
            for state in loop.run(batches, self.photos.held_out):
                if len(self.photos.unreadable) > unreadable:
                    unreadable = len(self.photos.unreadable)
                    self.progress.unreadable(self.photos.unreadable.copy())
                if self.rank > 0:
                    continue
                speed = len(members) * loop.views_seen / state.seconds
                line = f"{task.name}: {speed:.0f} views a second, loss {state.loss:.2f}{loop.remarks()}"
                self.progress.update(task.name, len(members) * (trial + state.progress) / len(task.checkpoints), line)
                if task.metrics and len(state.history) > points:
                    points = len(state.history)
                    lines = (f"{json.dumps(point)}\n" for point in task.whole_curve(state.history))
                    storage.publish(task.metrics, "".join(lines).encode())
                if (began := time.monotonic()) >= next_save and state.progress < 1:
                    for one in members:
                        with storage.drafted(one.task.checkpoints[one.trial]) as draft:
                            one.loop.checkpoint(draft)
                    next_save = began + max(pause, (time.monotonic() - began) / _CHECKPOINT_SHARE)
        except Diverged as error:
            checkpoint = task.checkpoints[trial]
            kept = f" The last good checkpoint is {storage.redacted(checkpoint)}." if storage.exists(checkpoint) else ""
            raise Diverged(f"{error}{kept} Lower the recipe's learning_rate, under another --out.") from error

    def _distribution_loss(self, generator: Generator) -> Loss:
        from cgnc.baselines.ttp import DistributionLoss

        own = generator.description
        photos = photos_of_classes(self.setup.shards, Labelling(own.classes), own.targets, own.size)
        return DistributionLoss(self.surrogates, photos, own.size)
