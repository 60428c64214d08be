"""How much the samples of one target differ, and what that costs: python -m benchmarks.variety GENERATOR EVAL

The same weights make two samples of each photo, once with a layout for each sample and once with one for all.
"""

import itertools
import sys

import torch
import torch.nn.functional as F

import pipeline
from benchmarks.victims import VICTIMS
from cgnc.classifiers.classifier import Classifier
from pipeline.sources.discover import discover
from pipeline.sources.images import as_batch, decode
from pipeline.sources.reader import read_shard

JUDGE = "densenet121.tv_in1k"
"""It also scores the samples with their mean taken away."""


def cosines(changes):
    """For each two perturbations, their cosine as they lie and at the shift where it is highest."""
    spectra = torch.fft.rfft2(F.normalize(changes.flatten(1)).view(changes.shape))
    shifted = (torch.fft.irfft2((a * b.conj()).sum(0)) for a, b in itertools.combinations(spectra, 2))
    return torch.tensor([(one[0, 0], one.max()) for one in shifted])


def main(file, data):
    generator, spools = (
        pipeline.load_generator(file),
        [read_shard(shard, None) for shard in discover(data, None).shards],
    )
    photos = as_batch(decode(spool.read(entry), 224) for spool in spools for entry in spool.entries)
    classes, numbers = torch.tensor(generator.description.targets), torch.arange(2 * len(photos))
    sources = numbers // 2
    targets = classes[(sources + len(classes) // 2 * (numbers % 2)) % len(classes)]
    first_ten = {int(target): numbers[targets == target][:10] for target in classes}
    victims = {name: Classifier(name).tuned(low_precision=False) for name in VICTIMS}
    counted = {name: victim.score(photos).prediction[sources] != targets for name, victim in victims.items()}
    for varied in (True, False):
        generator.network.varied = varied
        generator.weights_changed()
        samples = generator.perturb(photos, targets, sources=sources.tolist())
        changes = samples.float() - photos[sources]
        plain, shifted = torch.cat([cosines(changes[rows]) for rows in first_ten.values()]).mean(0)
        print(f"{'varied' if varied else 'one'} layout: cosine {plain:.2f}, at the best shift {shifted:.2f}")
        hits = {name: victim.score(samples).prediction == targets for name, victim in victims.items()}
        for name, own in hits.items():
            print(f"  {name}: {own[counted[name]].float().mean():.1%}", flush=True)
        others = counted[JUDGE] & ~torch.isin(numbers, torch.cat(list(first_ten.values())))
        means = torch.stack([changes[first_ten[target]].mean(0) for target in targets[others].tolist()])
        cleaned = victims[JUDGE].score((samples[others] - means).round().clamp(0, 255).byte()).prediction
        print(f"  without the mean of ten: {(cleaned == targets[others]).sum()} of {hits[JUDGE][others].sum()} left")


if __name__ == "__main__":
    main(*sys.argv[1:])
