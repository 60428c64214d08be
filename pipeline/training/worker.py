"""Train tasks on one worker, with checkpoints on storage."""

import json
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property

import safetensors.torch
import torch

from cgnc.classifiers.classifier import Classifier
from cgnc.errors import InputError, JobError
from cgnc.generators.generator import Generator
from cgnc.training.hardening import Hardening
from cgnc.training.loop import Training, success
from cgnc.training.losses import Loss
from cgnc.training.steps import Diverged, Loop
from pipeline.dataset.layout import Dataset
from pipeline.dataset.pairs import StoredPairs
from pipeline.io import storage
from pipeline.io.progress import Progress, log_error
from pipeline.sources.labels import Labelling
from pipeline.sources.stream import Photos, Position, photos_of_classes
from pipeline.training.tasks import AnyTask, HardeningTask, Setup, Task

_CHECKPOINT_SHARE = 0.03
"""Checkpoints are spaced so that they take at most this share of the time."""


def train_tasks(tasks: Sequence[AnyTask], progress: Progress, rank: int = 0, workers: int = 1) -> None:
    """`rank` and `workers` are those of the process group that shares each batch."""
    trainer = None
    for task in tasks:
        if trainer is None or trainer.setup is not task.setup:
            trainer = _Trainer(task.setup, progress, rank, workers)
        try:
            # In a group, every rank must take part even if another job has just finished the task.
            if workers > 1 or not storage.exists(task.result):
                trainer.finish(task) if isinstance(task, Task) else trainer.harden(task)
        except Exception as error:
            message = log_error(progress, error)
            # A lost rank shows as an error in the others. That and a storage fault are worth another start.
            is_bad_luck = storage.is_transient(error) or (workers > 1 and not isinstance(error, InputError | JobError))
            if not is_bad_luck:
                progress.failures({task.name: message})
            if is_bad_luck or workers > 1:  # Ray then stops the other ranks, which would wait for this one.
                raise


class _Trainer:
    def __init__(self, setup: Setup, progress: Progress, rank: int, workers: int) -> None:
        self.setup, self.progress, self.rank, self.workers = setup, progress, rank, workers

    @cached_property
    def surrogates(self) -> list[Classifier]:
        return [model.load() for model in self.setup.surrogates]

    @cached_property
    def judge(self) -> Classifier | None:
        return self.setup.judge.load() if self.setup.judge else None

    @cached_property
    def photos(self) -> Photos:
        return Photos(self.setup.shards, self.setup.size, self.setup.seed)

    def finish(self, task: Task) -> None:
        trained = [self._train(task, number) for number in range(len(task.trials))]
        if self.rank > 0:
            return
        best, choice = 0, {}
        if self.judge and self.photos.held_out is not None:
            scores = [success(generator, self.photos.held_out, self.judge) for generator in trained]
            by_ratio = {str(trial.recipe.mask_ratio): score for trial, score in zip(task.trials, scores)}
            best, choice = scores.index(max(scores)), {"auto": {"judge": self.judge.name, "success": by_ratio}}
        generator = trained[best]
        recipe = generator.description.recipe | choice | asdict(task.budget) | asdict(task.trials[best].recipe)
        generator.description = replace(generator.description, recipe=recipe)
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
        self._run(hardening, task, 0)
        if self.rank == 0:
            storage.publish(task.result, safetensors.torch.save(hardening.weights()), replace=False)
            storage.remove(task.checkpoints[0])

    def _train(self, task: Task, trial: int) -> Generator:
        """One trial, from its checkpoint if it has one."""
        recipe, generator, setup = task.trials[trial].recipe, task.start(), self.setup
        loss = self._distribution_loss(generator) if recipe.loss == "distribution" else None
        training = Training(
            generator, self.surrogates, recipe, task.budget, setup.seed, self.rank, self.workers, loss, task.later
        )
        self._run(training, task, trial)
        return generator

    def _run(self, training: Loop, task: AnyTask, trial: int) -> None:
        checkpoint, setup = task.checkpoints[trial], self.setup
        if storage.exists(checkpoint):
            with storage.on_disk(checkpoint) as file:
                training.resume(file, storage.redacted(checkpoint))
        start = Position(*(training.state.data or ()))
        batches = self.photos.batches(training.batch, training.rows, start, torch.get_num_threads())
        next_save, points, unreadable = time.monotonic() + setup.checkpoint_seconds, len(training.state.history), 0
        try:
            for state in training.run(batches, self.photos.held_out):
                if len(self.photos.unreadable) > unreadable:
                    unreadable = len(self.photos.unreadable)
                    self.progress.unreadable(self.photos.unreadable.copy())
                if self.rank > 0:
                    continue
                line = f"{task.name}: {training.views_seen / state.seconds:.0f} views a second, loss {state.loss:.2f}"
                line += training.remarks()
                self.progress.update(task.name, (trial + state.progress) / len(task.checkpoints), line)
                if task.metrics and len(state.history) > points:
                    points = len(state.history)
                    storage.publish(task.metrics, "".join(f"{json.dumps(point)}\n" for point in state.history).encode())
                if (began := time.monotonic()) >= next_save and state.progress < 1:
                    with storage.drafted(checkpoint) as draft:
                        training.checkpoint(draft)
                    next_save = began + max(setup.checkpoint_seconds, (time.monotonic() - began) / _CHECKPOINT_SHARE)
        except Diverged as error:
            kept = f" The last good checkpoint is {storage.redacted(checkpoint)}." if storage.exists(checkpoint) else ""
            raise Diverged(f"{error}{kept} Lower the recipe's learning_rate, under another --out.") from error

    def _distribution_loss(self, generator: Generator) -> Loss:
        from cgnc.baselines.ttp import DistributionLoss

        own = generator.description
        photos = photos_of_classes(self.setup.shards, Labelling(own.classes), own.targets, own.size)
        return DistributionLoss(self.surrogates, photos, own.size)
