"""One generator's figures for docs/strength.md: python -m benchmarks.strength GENERATOR EVAL OUT [PART ...]

EVAL is photos that it did not train on. OUT keeps the datasets, so a rerun does only what is missing.
"""

import itertools
import sys
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq
import torch
import torch.nn.functional as F

import pipeline
from benchmarks import commands
from benchmarks.victims import MODERN
from benchmarks.victims import VICTIMS as CNNS
from cgnc.classifiers.classifier import Classifier
from pipeline.dataset.images import stored_images

JUDGE = "densenet121.tv_in1k"
"""It also scores the samples with their mean taken away."""
FEW = {"limit": 20, "targets": "150,426"}
"""What per-image attacks are measured on."""


def cosines(changes):
    """For each two perturbations, their cosine as they lie and at the shift where it is highest."""
    spectra = torch.fft.rfft2(F.normalize(changes.flatten(1)).view(changes.shape))
    shifted = (torch.fft.irfft2((a * b.conj()).sum(0)) for a, b in itertools.combinations(spectra, 2))
    return torch.tensor([(one[0, 0], one.max()) for one in shifted])


class Measure:
    def __init__(self, generator, photos, out):
        self.generator, self.photos, self.out = generator, photos, Path(out)

    def score(self, name, victims, **options):
        options = options if "method" in options else options | {"generator": self.generator}
        commands.cgnc("generate", self.photos, out=self.out / name, victims=",".join(victims), **options)
        rows = pipeline.stats(self.out / name, by="victim,eps").to_pylist()
        psnr = pipeline.sql(self.out / name, "SELECT eps, avg(psnr) AS psnr FROM samples GROUP BY eps").to_pylist()
        for one in psnr:
            own = {row["victim"]: row["success"] for row in rows if row["eps"] == one["eps"]}
            print(f"{name}, eps {one['eps']}: {one['psnr']:.1f} dB, CNN mean {fmean(map(own.get, CNNS)):.1%}")
            print("  " + ", ".join(f"{victim} {own[victim]:.1%}" for victim in victims), flush=True)

    def panels(self):
        self.score("panels", CNNS + MODERN, targets_per_image=2)
        rows = pipeline.stats(self.out / "panels", by="victim,target").to_pylist()
        for name, panel in {"CNN": CNNS, "modern": MODERN}.items():
            by_class = {
                target: fmean(row["success"] for row in rows if row["target_name"] == target and row["victim"] in panel)
                for target in {row["target_name"] for row in rows}
            }
            print(
                f"  {name} mean by class:",
                *(f"{one} {by_class[one]:.1%}," for one in sorted(by_class, key=by_class.get)),
            )

    def variety(self):
        """From the samples of `panels`."""
        samples, sources = (pq.read_table(self.out / "panels" / name) for name in ("samples", "sources"))
        place = {source: row for row, source in enumerate(sources["source_id"].to_pylist())}
        images, targets = stored_images(samples), torch.tensor(samples["target"].to_pylist())
        changes = images.float() - stored_images(sources)[[place[one] for one in samples["source_id"].to_pylist()]]
        first_ten = {target: torch.nonzero(targets == target)[:10, 0] for target in set(targets.tolist())}
        plain, shifted = torch.cat([cosines(changes[rows]) for rows in first_ten.values()]).mean(0)
        others = ~torch.isin(torch.arange(len(targets)), torch.cat(list(first_ten.values())))
        means = torch.stack([changes[first_ten[target]].mean(0) for target in targets[others].tolist()])
        judge, cleaned = Classifier(JUDGE).tuned(False), (images[others] - means).round().clamp(0, 255).byte()
        before, after = (
            int((judge.score(one).prediction == targets[others]).sum()) for one in (images[others], cleaned)
        )
        print(f"cosine {plain:.2f}, at the best shift {shifted:.2f}. Without the mean of ten: {after} of {before} left")

    def bounds(self):
        self.score("bounds", CNNS, eps="8,12", targets_per_image=1, limit=100)

    def refine(self):
        for steps in (0, 20):
            self.score(f"refine-{steps}", CNNS + MODERN, refine=steps, **FEW)

    def logit(self):
        self.score("logit", CNNS + MODERN, method="logit", **FEW)


PARTS = ["panels", "variety", "bounds", "refine", "logit"]

if __name__ == "__main__":
    if len(sys.argv) < 4 or set(sys.argv[4:]) - set(PARTS):
        sys.exit(f"{__doc__}The parts are {', '.join(PARTS)}.")
    for part in sys.argv[4:] or PARTS:
        getattr(Measure(*sys.argv[1:4]), part)()
