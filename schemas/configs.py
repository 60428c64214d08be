"""Each command's options. The same fields are its flags, its Python keywords and its keys in a TOML file."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _listed(value: Any) -> Any:
    values = [value] if isinstance(value, str | int | os.PathLike) else value
    return [str(item) for item in values] if isinstance(values, list | tuple | range) else values


def _split(value: Any) -> Any:
    items = _listed(value)
    if not isinstance(items, list):
        return items
    return list(dict.fromkeys(part.strip() for item in items for part in item.split(",") if part.strip()))


def _split_targets(value: Any) -> Any:
    """An int stays an index, also where some class has the same digits as its name."""
    items = value if isinstance(value, list | tuple | range) else [value]
    if not all(isinstance(item, str) or hasattr(item, "__index__") for item in items):
        return value
    return _split([item if isinstance(item, str) else f"#{item}" for item in items])


def _split_numbers(value: Any) -> Any:
    items = value if isinstance(value, list | tuple | range) else [value]
    return [part for item in items for part in (_split(item) if isinstance(item, str) else [item])]


Paths = Annotated[list[str], BeforeValidator(_listed)]
Names = Annotated[list[str], BeforeValidator(_split), Field(min_length=1)]
Targets = Annotated[list[str], BeforeValidator(_split_targets), Field(min_length=1)]
TableFormat = Literal["table", "csv", "json", "markdown", "latex"]
Count = Annotated[int, Field(gt=0)]
Eps = Annotated[int, Field(ge=1, le=255)]
Bounds = Annotated[
    list[Eps], BeforeValidator(_split_numbers), AfterValidator(lambda bounds: sorted(set(bounds))), Field(min_length=1)
]
Size = Annotated[int, Field(ge=16, le=2048)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Minutes = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)

    verbose: bool = Field(False, exclude=True)
    """Print the workers' logs, and the traceback of any error."""


class OutputOptions(Options):
    out: str | None = Field(None, exclude=True)
    """Where to write: a path or a URL. The same command again resumes it. Required, here or in the config."""


class FormatOptions(Options):
    format: TableFormat = "table"
    """How the command prints its table."""


class SplitOptions(Options):
    split: Literal["all", "train", "held-out"] = "all"
    """Take all of DATA, four fifths of it (train), or the other fifth (held-out)."""


class RayOptions(Options):
    address: str | None = None
    """A Ray cluster, such as auto or HOST:6379. Default: RAY_ADDRESS, or else an embedded Ray."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """What to compute on. auto takes GPUs where there are any, and cuda refuses to run without."""

    def ray_options(self) -> dict[str, Any]:
        """For a stage of this command."""
        return {"address": self.address, "device": self.device, "verbose": self.verbose}


class ClusterOptions(RayOptions):
    dry_run: bool = False
    """Check the input and print the plan. Nothing is started or written."""


class LabelOptions(Options):
    labels: str = "auto"
    """auto, none, or the file that lists the images' labels."""
    label_column: str | None = None
    """The column that holds the labels, where that is ambiguous."""
    label_base: Annotated[int, Field(ge=0, le=1)] | None = None
    """The number that the input gives to the first class, 0 or 1, where that is ambiguous."""


class BudgetOptions(Options):
    steps: Count | None = None
    """Optimiser steps. When fine-tuning, for each class."""
    minutes: Minutes | None = None
    """Training time of the whole command. The schedule is fitted to it."""

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if self.steps and self.minutes:
            raise ValueError("give steps or minutes, not both")
        return self


class LearningOptions(BudgetOptions, ClusterOptions, OutputOptions):
    targets: Targets | None = None
    """N8, C20, C50, C100, C200, all, or indices, WordNet ids or names, separated by commas."""
    surrogates: Names | None = None
    """The classifiers to train against. Default: resnet50.tv_in1k, which the fast preset follows with small CNNs and
    transformers. When fine-tuning, the parent's."""
    seed: Seed = 0
    """Fixes the initial weights, the order of the photos and their views."""
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 15
    """The least time between checkpoints. Large ones are spaced further, to take at most 3% of the time."""
    prompts: dict[str, str] = {}
    """CLIP prompts by class, in place of "a photo of a NAME"."""
    recipe: dict[str, Any] = {}
    """Fields of the preset's recipe to change. See docs/training.md."""
    target_photos: Paths = []
    """Photos that show the targets, in a folder for each. A new target's pattern starts from one, and forms sooner."""


class NewGeneratorOptions(LearningOptions):
    preset: str = "fast"
    """fast, paper, or one of the baselines in docs/reproduce.md."""
    eps: Eps = 16
    """The bound on each pixel's change, in 255ths."""
    size: Size | None = None
    """Side of the images, in pixels. Default: the first surrogate's."""
    workers: Count = 1
    """Data-parallel workers, which share one global batch."""


class TrainConfig(SplitOptions, NewGeneratorOptions):
    pass


class MaskOptions(Options):
    mask_ratio: Share | Literal["auto"] | None = None
    """Share of the perturbation's patches that fine-tuning zeroes. auto picks it per class. Default: the preset's."""
    validation_model: str | None = None
    """The classifier that judges the candidates of an auto mask ratio. Not a surrogate, and best not a victim."""
    parallel: Count | None = None
    """Classes to fine-tune at once. Default: one per GPU, or per 4 cores."""


class FinetuneConfig(SplitOptions, MaskOptions, LearningOptions):
    generator: str | None = None
    """The parent: a generator file, or the folder that train wrote."""


class PrecisionOptions(Options):
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The victims' precision. auto gives fp32's predictions: bf16 where the hardware has it, and fp32 for close calls.
    bf16 alone changes a few."""


class ScoringOptions(PrecisionOptions):
    victims: Names | None = None
    """The classifiers to score, or none. Default for ImageNet: ResNet-50, DenseNet-121, Inception-v3 and VGG-16.
    run adds Swin-T."""
    score_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """Score only this share of the sources, drawn by id. A larger one later adds the rest. Default: as before, or 1."""


class SampleOptions(LabelOptions, ScoringOptions):
    targets_per_image: Count | None = None
    """Draw this many targets for each image, in place of all."""
    limit: Count | None = None
    """Take only the first so many images."""


class GenerateConfig(SplitOptions, SampleOptions, ClusterOptions, OutputOptions):
    generator: Paths = []
    """A generator file, or a folder that train or finetune wrote. Repeat it for more."""
    method: Literal["mim", "dim", "logit", "pgd", "noise"] | None = None
    """A per-image attack on the surrogates, in place of a generator."""
    refine: Annotated[int, Field(ge=0, le=1000)] = 0
    """Gradient steps on the surrogates for each of a generator's samples. Slower, and stronger. Try 10."""
    surrogates: Names | None = None
    """The classifiers that --method or --refine uses. Default: resnet50.tv_in1k, or the generator's own."""
    iterations: Count | None = None
    """Steps of a per-image attack. Default: the method's own."""
    targets: Targets | None = None
    """Only these of the generators' targets."""
    eps: Bounds | None = None
    """The bound, in 255ths, or several, such as 4,8,16. Default: what each generator was trained for."""
    size: Size | None = None
    """Side of the stored images, in pixels. Default: the generators'."""
    seed: Seed = 0
    """Fixes the draw of targets, and how each sample lays out its pattern."""
    unit_samples: Count = 4096
    """About how many samples go into one unit of work, and so into one file."""
    workers: Count | None = None
    """Actors. Default: one per GPU, or per 4 cores."""


class EvaluateConfig(ScoringOptions, ClusterOptions):
    defences: Names = ["none"]
    """none, jpeg75, bits4, gaussian3, median3, mean3, resize80 and the like."""
    drop: Names | None = None
    """Take these victims, and all their rows, out of the dataset."""
    workers: Count | None = None
    """Actors. Default: one per GPU, or per 4 cores."""


class RunConfig(SampleOptions, MaskOptions, NewGeneratorOptions):
    eval_data: Paths = []
    """The images to make samples of. Default: a fifth of DATA, which is then not trained on."""
    generator: Paths = []
    """Skip training, and take this generator. With --steps or --minutes, it is fine-tuned first."""


class AuditConfig(LabelOptions, PrecisionOptions, ClusterOptions, OutputOptions, BudgetOptions):
    data: Paths = []
    """Photos of the kind that the models get. With labels, accuracy is measured too."""
    generator: Paths = []
    """A generator file, or the folder that train or run wrote. Default: train one, on four fifths of the photos."""
    surrogates: Names | None = None
    """The classifiers to train against. Default: train's, or the first model itself if it has classes of its own."""
    targets: Targets | None = None
    """The attacker's targets. Default: the generator's, or train's."""
    eps: Bounds = [2, 4, 8, 16]
    """The bounds to try, in 255ths."""
    photos: Count | None = None
    """Score at most so many photos, drawn from all over the data. Default: 200, or 50 for detectors."""
    fail_above: Annotated[float, Field(ge=0, le=100)] | None = None
    """Exit with status 3 if a transfer success is over so many percent, and with 4 if the audit is inconclusive."""
    seed: Seed = 0
    """The seed of every job."""


class HardenConfig(LabelOptions, BudgetOptions, ClusterOptions, OutputOptions):
    data: Paths = []
    """Photos to train on, which need no labels, or a dataset that generate wrote."""
    eval_data: Paths = []
    """Other photos, to test the result on. With labels, accuracy is measured too."""
    generator: Paths = []
    """Generators of your own to learn from, beside the one that trains against the model."""
    steps: Count | None = None
    """Optimiser steps."""
    minutes: Minutes | None = None
    """Training time, without the test. Default: 10."""
    eps: Eps = 16
    """The bound to defend against, in 255ths."""
    size: Size | None = None
    """Side of the images, in pixels. Default: the model's."""
    workers: Count = 1
    """Data-parallel workers, which share one global batch."""
    recipe: dict[str, Any] = {}
    """Fields of the recipe to change. See docs/hardening.md."""
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 15
    """The least time between checkpoints."""
    surrogates: Names | None = None
    """What the test's fresh attacker trains against. Default: densenet121.tv_in1k, or else the original model."""
    attack_minutes: Minutes = 3
    """Training time of each of the test's three attackers."""
    attack_steps: Count | None = None
    """In place of that, their steps. The Logit attack then takes at most as many."""
    photos: Count = 200
    """Test on at most so many photos, drawn from all over --eval-data."""
    seed: Annotated[int, Field(ge=0, lt=2**62)] = 0
    """The seed of every job."""


class DoctorConfig(RayOptions):
    out: str | None = None
    """A folder or URL that jobs will write to. Each kind of node writes a small file there, and removes it."""
    surrogate: str | None = None
    """The classifier of the training step, which has ImageNet's classes or its own. Default: resnet50.tv_in1k."""


class StatsConfig(FormatOptions):
    by: Names | None = None
    """Any of victim, target, generator, kind, surrogate, defence, eps, label, dataset, addition. Default: victim,
    target, and kind if there are several."""
    only_correct: bool = False
    """Keep only sources that the victim classified correctly."""
    exclude_already_target: bool = True
    """Leave out sources that the victim took for the target before the attack. On, unless you give it =false."""
    compare: Literal["generator", "kind", "surrogate", "eps", "dataset"] | None = None
    """Give paired differences between the values of this column, on the source-target pairs that they share."""


class SqlConfig(FormatOptions):
    pass


class ReportConfig(Options):
    out: str | None = None
    """The page to write. Default: DATASET/report.html."""


class ExportConfig(OutputOptions):
    format: Literal["wds", "imagefolder"] = "wds"
    """WebDataset shards that timm reads, or a folder per class."""
    min_fooled: Annotated[int, Field(ge=0)] = 0
    """Keep only samples that at least this many black-box victims took for the target."""
    clean: Annotated[int, Field(ge=0)] = 0
    """Mix in this many copies of each clean source."""
    validation: Share = 0
    """Share of the sources, with all their samples, that form a validation split."""
    shard_size: Count = 1000
    """Images in each shard."""
    seed: Seed = 0
    """Fixes the split and the shuffle."""


class PackConfig(LabelOptions, OutputOptions):
    classes: str = "imagenet"
    """What labels refer to: imagenet, or a text file with one class name a line."""
    shard_size: Count = 1000
    """Images in each shard."""


class ImportConfig(OutputOptions):
    surrogates: Names | None = None
    """What the checkpoint was trained against, by full timm name, such as resnet152.tv_in1k."""
    targets: Names = ["N8"]
    """The classes that it was trained for."""
    eps: Eps = 16
    """The bound that it was trained for, in 255ths."""
    size: Size | None = None
    """Side of the images, in pixels. Default: the first surrogate's."""


class ReproduceConfig(ClusterOptions, LabelOptions, FormatOptions, OutputOptions):
    data: Paths = []
    """The photos to train on."""
    eval_data: Paths = []
    """The photos to score on."""
    budget: Annotated[float, Field(gt=0, le=1)] = 1
    """Share of the paper's training that each generator gets."""
    minutes: Minutes | None = None
    """In place of a share: the time that each method trains, for all its generators. Fine-tuning adds half."""
    iteration_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """Share of their steps that the per-image attacks take. Default: the budget."""
    methods: Names | None = None
    """Only these rows of the table."""
    surrogates: Names | None = None
    """In place of the paper's. The table says so."""
    victims: Names | None = None
    """In place of the paper's. The table says so."""
    weights: dict[str, str] = {}
    """Weight files, by column, for victims that no hub serves."""
    targets: Names | None = None
    """In place of the paper's. The table says so."""
    size: Size | None = None
    """Side of the images, in pixels. Default: the surrogate's."""
    limit: Count | None = None
    """Score only the first so many photos."""
    seed: Seed = 0
    """The seed of every job."""

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if self.minutes and self.budget < 1:
            raise ValueError("give budget or minutes, not both")
        return self


COMMANDS: dict[str, type[Options]] = {
    "audit": AuditConfig,
    "harden": HardenConfig,
    "run": RunConfig,
    "train": TrainConfig,
    "finetune": FinetuneConfig,
    "generate": GenerateConfig,
    "evaluate": EvaluateConfig,
    "stats": StatsConfig,
    "sql": SqlConfig,
    "report": ReportConfig,
    "export": ExportConfig,
    "pack": PackConfig,
    "import": ImportConfig,
    "reproduce": ReproduceConfig,
    "doctor": DoctorConfig,
}
