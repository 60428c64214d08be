"""The report's examples, and the image quality of a spread of samples."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from pipeline.analysis.sql import connect, scan
from pipeline.dataset.layout import Dataset
from pipeline.dataset.names import part_of, samples_of, unit_of
from pipeline.dataset.row_groups import images_where
from pipeline.sources.images import Pixels, file_bytes

EXAMPLES = 12
QUALITY_SAMPLES = 48
_UNITS = 4
_SHOWN_PX = 224


@dataclass(frozen=True)
class Example:
    row: dict[str, Any]
    """Its columns in `samples`, its source's `key`, and each victim's `predictions`."""
    source: Pixels
    sample: Pixels

    def pictures(self) -> list[bytes]:
        """Clean, the perturbation stretched to the full range, and adversarial."""
        amplified = 127.5 + (self.sample.astype(np.float32) - self.source) * (127.5 / self.row["eps"])
        return [_picture(pixels) for pixels in (self.source, amplified.clip(0, 255).astype(np.uint8), self.sample)]

    def ssim(self) -> float:
        from skimage.metrics import structural_similarity

        return structural_similarity(
            self.source, self.sample, channel_axis=2, gaussian_weights=True, use_sample_covariance=False
        )


def examples(dataset: Dataset, eps: int | None = None) -> list[Example]:
    """Samples of a few units, in an order that no outcome decides, with different sources first."""
    parts = [n for n, part in enumerate(dataset.plan.all_parts()) if any(eps in (None, own) for _, own, _ in part)]
    stored = [name for name in dataset.names("samples") if part_of(name) in parts]
    units = stored[:: max(1, len(stored) // _UNITS)][:_UNITS]
    transfers = [name for name in dataset.undefended() if samples_of(name) in units]
    sources_in = sorted({*map(unit_of, units)})
    with connect(dataset) as database:
        rows = (
            database.sql(
                f"""SELECT sample_id, source_id, s.label, target, generator, eps, key,
                    predictions, coalesce(fooled, 0) AS fooled
                FROM {scan(dataset, "samples", units)} s
                JOIN (SELECT source_id, key FROM {scan(dataset, "sources", sources_in)}) USING (source_id)
                LEFT JOIN (
                    SELECT sample_id,
                        avg((success AND clean_pred <> target)::INT) FILTER (NOT is_surrogate) AS fooled,
                        list({{victim: victim, white: is_surrogate, clean: clean_pred, adv: adv_pred,
                               success: success AND clean_pred <> target}}
                             ORDER BY is_surrogate, victim) AS predictions
                    FROM {scan(dataset, "transfers", transfers)}
                    WHERE adv_pred IS NOT NULL GROUP BY ALL) USING (sample_id)
                WHERE eps = {eps or "eps"}
                ORDER BY predictions IS NULL, row_number() OVER (PARTITION BY source_id ORDER BY sample_id), sample_id
                LIMIT {QUALITY_SAMPLES}"""
            )
            .to_arrow_table()
            .to_pylist()
        )
    sources = images_where(dataset, "sources", sources_in, "source_id", {row["source_id"] for row in rows})
    samples = images_where(dataset, "samples", units, "sample_id", {row["sample_id"] for row in rows})
    return [Example(row, sources[row["source_id"]], samples[row["sample_id"]]) for row in rows]


def shown(candidates: list[Example], count: int = EXAMPLES) -> list[Example]:
    """Two thirds that fooled most black-box victims and one third that did not, where there are enough of each."""
    failures = [one for one in candidates if one.row["fooled"] < 0.5]
    successes = [one for one in candidates if one.row["fooled"] >= 0.5][: count - min(len(failures), count // 3)]
    return (successes + failures)[:count]


def _picture(pixels: Pixels) -> bytes:
    (image := Image.fromarray(pixels)).thumbnail((_SHOWN_PX, _SHOWN_PX))
    return file_bytes(image, "WEBP", lossless=True, method=0)
