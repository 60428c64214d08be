"""The Hugging Face dataset card, through which `datasets.load_dataset` opens the folder."""

from pipeline.io.escaping import markdown
from schemas.manifest import Manifest
from schemas.tables import ALL_SCHEMAS

_TEXT = """
# Targeted adversarial images

Made with cgnc, to test and harden image classifiers. The images keep the licence of the photos they were made from.

- Generators: {generators}
- Surrogates: {surrogates}
- Victims: {victims}

| table | one row per | columns |
|---|---|---|
{tables}

`label` is the true class, and null when unknown. `target` is the attack's class. Both are 0-based. Train on `label`.
`eps` and `linf` are in 255ths. Images are lossless: resizing them or saving them as JPEG weakens the attack.
`manifest.json` has the settings, the weight hashes and the counts.
"""
_ROWS = {
    "samples": "adversarial image",
    "sources": "clean image",
    "transfers": "sample, victim and defence",
    "skipped": "unreadable image",
}


def card(manifest: Manifest) -> str:
    has_detector = any(victim.is_detector for victim in manifest.victims)
    tables = _ROWS | ({"detections": "sample, detector and defence"} if has_detector else {})
    configs = "".join(
        f"- config_name: {table}\n  data_files:\n  - split: train\n    path: {table}/*.parquet\n"
        + ("  default: true\n" if table == "samples" else "")
        for table in tables
    )
    return f"---\ntask_categories:\n- image-classification\nconfigs:\n{configs}---\n" + _TEXT.format(
        generators=len(manifest.distinct_generators()),
        surrogates=markdown(", ".join(sorted({name for one in manifest.generators for name in one.surrogates}))),
        victims=markdown(", ".join(victim.name for victim in manifest.victims)) or "none",
        tables="\n".join(
            f"| {table} | {row} | {', '.join(ALL_SCHEMAS[table].names)} |" for table, row in tables.items()
        ),
    )
