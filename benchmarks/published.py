"""The published generators on the task of weaves.py, for docs/reproduce.md: python -m benchmarks.published OUT

OUT keeps the generators and datasets, so a rerun does only what is missing.
"""

import sys
from pathlib import Path

import pipeline
from benchmarks import weaves
from cgnc.training.recipe import PRESETS
from pipeline.runtime.connection import Connection

TARGETS = ["red rows", "green columns", "grey plaid", "magenta columns"]
RECIPE = {"batch": 8}
STEPS = {
    "paper": 120,
    "paper-no-attention": 120,
    "paper-one-hot": 120,
    "c-gsp": 120,
    "man": 800,
    "ttp": 80,
    "dgta-pi": 80,
}
"""For each generator. The last two presets have one for each target."""
FINETUNE_STEPS = 20


def trained(out, preset, steps, targets=TARGETS):
    folder = out / "generators" / "-".join([preset, str(steps), *targets])
    options = {"surrogates": str(out / "surrogate.toml"), "targets": targets, "steps": steps, "recipe": RECIPE}
    if preset == "man":  # At a constant rate, its loss leaps up now and then.
        options["recipe"] = RECIPE | {"decay_share": 0.5}
    pipeline.train(out / "train", folder, preset=preset, **options)
    return folder


def scored(out, name, generators):
    """Targeted success on the surrogate, on the victim, and that of the worst target on the victim."""
    dataset, victims = out / "datasets" / name, [str(out / f"{model}.toml") for model in ("surrogate", "victim")]
    pipeline.generate(out / "test", dataset, generator=[*map(str, generators)], victims=victims)
    whole = {row["victim"]: row["success"] for row in pipeline.stats(dataset, by="victim").to_pylist()}
    rows = pipeline.stats(dataset, by="victim,target").to_pylist()
    return whole["surrogate"], whole["victim"], min(row["success"] for row in rows if row["victim"] == "victim")


def rows(out):
    yield "paper after one step", [trained(out, "paper", 1)]
    for preset, steps in STEPS.items():
        groups = [[target] for target in TARGETS] if PRESETS[preset].single_target else [TARGETS]
        yield preset, [trained(out, preset, steps, group) for group in groups]
    parent = trained(out, "paper", STEPS["paper"])
    for ratio in (0.2, 0):
        options = {"generator": parent, "steps": FINETUNE_STEPS, "recipe": RECIPE}
        pipeline.finetune(out / "train", folder := out / "generators" / f"mask-{ratio}", mask_ratio=ratio, **options)
        yield f"paper fine-tuned with a mask of {ratio}", [folder]


def main(out):
    if not (out / "victim.toml").exists():
        weaves.write_task(out)
    print(f"Chance is {1 / len(weaves.CLASSES):.1%}. Success on the surrogate, on the victim, and its worst target:")
    with Connection(None):
        for name, generators in rows(out):
            print(f"  {name}:", *(f"{one:.1%}" for one in scored(out, name, generators)), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
