"""Where each command keeps its files, below its --out."""

from pipeline.io import storage

TRAIN, FINETUNE, DATASET = STAGES = "train", "finetune", "dataset"
"""The folders of a whole run."""
HARDENED = "model.safetensors", "model.toml"
METRICS = "metrics.jsonl"
REPORT = "report.html"
GENERATOR_SUFFIX = ".safetensors"
GENERATOR = f"generator{GENERATOR_SUFFIX}"
PER_CLASS = "generators"
"""The folder of fine-tuned generators."""


def hidden(out: str, *names: str) -> str:
    """A file that is for jobs and not for people: a claim, a checkpoint, a heartbeat or a log."""
    return storage.join(out, ".cgnc", *names)
