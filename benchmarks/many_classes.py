"""Generators for hundreds of classes: python -m benchmarks.many_classes TRAIN EVAL OUT [PART ...]

TRAIN and EVAL are photos. OUT keeps the generators and datasets, so a rerun does only what is missing.
"""

import sys
from dataclasses import replace
from pathlib import Path

import cgnc
import pipeline
from benchmarks import commands
from benchmarks.victims import VICTIMS
from cgnc.classes import imagenet
from cgnc.classifiers.classifier import Classifier
from cgnc.generators.generator import Generator
from cgnc.training.loop import Training
from cgnc.training.recipe import PRESETS, Budget
from pipeline.models.checked import DEFAULT_SURROGATE
from pipeline.models.generators import find_generators
from pipeline.sources.discover import discover
from pipeline.sources.stream import Photos, survey

C200_STEPS, ALL_STEPS = 1500, 3000


class Measure:
    def __init__(self, train, evaluation, out):
        self.train_data, self.eval_data, self.out = train, evaluation, Path(out)

    def learn(self, command, name, memory=False, **options):
        """Prints what it cost, unless it was done before."""
        out = self.out / name
        is_new = not out.exists()
        cost = commands.cgnc(command, self.train_data, out=out, memory=memory, **options)
        ends = [cgnc.load(file).description.history[-1] for file in find_generators([out])]
        views, in_steps = (sum(end[key] for end in ends) for key in ("views", "step_seconds"))
        run = f", {cost.seconds:.0f} s in all" + memory * f", {cost.gib:.2f} GiB" if is_new else ""
        print(f"{name}: {views:,} views, {in_steps:.0f} s in steps{run}", flush=True)
        return out

    def learn_here(self, name, generators, recipe, budget):
        """For the controls that no command trains."""
        (out := self.out / name).mkdir(exist_ok=True)
        surrogate, start = Classifier(DEFAULT_SURROGATE).tuned(low_precision=True), 0
        photos = Photos(survey(discover(self.train_data, None).shards, 224, 0))
        for number, generator in enumerate(generators):
            if not (file := out / f"{number}.safetensors").exists():
                training = Training(generator, [surrogate], recipe, budget, seed=number)
                *_, state = training.run(photos.batches(recipe.batch, training.rows, start, 1))
                generator.save(file)
                start += state.step
        return out

    def score(self, name, generators, victims=VICTIMS, memory=False, **options):
        """Each of `generators` gets the same pairs of photo and target. The first is compared with the others."""
        datasets = [self.out / "datasets" / f"{generator.name}-{name}" for generator in generators]
        for generator, dataset in zip(generators, datasets):
            options |= {"generator": generator, "victims": ",".join(victims), "precision": "bf16"}
            cost = commands.cgnc("generate", self.eval_data, out=dataset, memory=memory, **options)
            print(dataset.name + memory * f", {cost.gib:.2f} GiB")
            for row in (row for by in ("victim", "none") for row in pipeline.stats(dataset, by=by).to_pylist()):
                rates = "{success:.1%} ({low:.1%} to {high:.1%}) of {samples}".format(**row)
                print(f"  {row.get('victim', 'mean')}: {rates}", flush=True)
        for other in datasets[1:]:
            print(*pipeline.stats([other, datasets[0]], by="none", compare="dataset").to_pylist(), flush=True)

    def c200(self):
        trained = [
            self.learn("train", name, preset=preset, targets="C200", steps=C200_STEPS)
            for name, preset in {"c200": "fast", "c200-one-hot": "fast-one-hot"}.items()
        ]
        self.score("all", trained, targets_per_image=4)

    def apart(self):
        """Every fourth class of C200 in a generator of its own, with the views that it has among the 200."""
        shared = self.learn("train", "c200", preset="fast", targets="C200", steps=C200_STEPS)
        own, recipe = pipeline.load_generator(shared).description, PRESETS["fast"].train
        targets = own.targets[::4]
        alone = (Generator.create(replace(own, targets=(one,), prompts=(imagenet().prompt(one),))) for one in targets)
        # Two views a step are what a class of N8 gets, which the recipe is made for.
        budget = Budget(steps=C200_STEPS * recipe.batch // len(own.targets) // 2)
        trained = [shared, self.learn_here("c200-apart", alone, replace(recipe, batch=2), budget)]
        self.score("quarter", trained, targets=",".join(map(str, targets)), targets_per_image=2)

    def photos(self):
        """Every tenth class of C200, with the views that it has among the 200. TRAIN has labelled photos of each."""
        targets = imagenet().select("C200")[::10]
        options = {"targets": ",".join(map(str, targets)), "steps": C200_STEPS // 10, "surrogates": DEFAULT_SURROGATE}
        trained = [
            self.learn("train", "c20-photos", target_photos=self.train_data, **options),
            self.learn("train", "c20-one-hot", preset="fast-one-hot", **options),
        ]
        self.score("few", trained, targets_per_image=2, limit=60)

    def all(self):
        trained = self.learn("train", "all", memory=True, targets="all", steps=ALL_STEPS)
        self.score("all", [trained], memory=True, targets_per_image=5)


PARTS = ["c200", "apart", "photos", "all"]

if __name__ == "__main__":
    if len(sys.argv) < 4 or set(sys.argv[4:]) - set(PARTS):
        sys.exit(f"{__doc__}The parts are {', '.join(PARTS)}.")
    for part in sys.argv[4:] or PARTS:
        getattr(Measure(*sys.argv[1:4]), part)()
