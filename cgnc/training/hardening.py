"""Make a classifier harder to fool: it learns to see in an attacked photo what the original sees in the clean one.

That needs no labels. The attacks come from a rival, a generator that keeps training against the model as it changes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, distributed, nn

from cgnc.classifiers.classifier import Classifier
from cgnc.classifiers.loading import unwrapped
from cgnc.devices import upload
from cgnc.errors import InputError
from cgnc.generators.generator import Generator
from cgnc.generators.transform import RandomPerturbation
from cgnc.training import views
from cgnc.training.loop import Training
from cgnc.training.recipe import PRESETS, Budget, Difficulty, Recipe
from cgnc.training.steps import Loop, prefixed, taken

Pairs = Callable[[int], tuple[Tensor, Tensor]]
"""From a step to some stored sources and their samples, as uint8."""

_HEAD_START = 0.08
"""For this share of the budget only the rival learns, so that its patterns have formed when they are needed."""
_ROUND = 8
"""The rival gets a new copy of the model every so many steps, and then takes as many steps itself."""
_TEMPERATURE = 2


@dataclass(frozen=True)
class HardeningRecipe:
    batch: int = 32
    """Photos in each step, over all workers."""
    learning_rate: float = 0.0015
    """Adam's, as a share of each tensor's mean magnitude, so that one value suits any architecture."""
    attacked: float = 0.6
    """The share of each batch that is attacked. 0 fine-tunes on clean photos alone."""
    features: float = 10
    """The weight of the last feature map's error, against that of the class probabilities."""
    window: float = 5 / 7
    """Side of the views, as a share of the image's, where the model takes a smaller one."""
    mix: float = 0.5
    """The share of photos that are blended with another."""
    vary: bool = True
    """As in `RandomPerturbation`."""

    def __post_init__(self) -> None:
        Recipe(batch=self.batch, learning_rate=self.learning_rate, window=self.window)  # It checks those three.
        if not (0 <= self.attacked <= 1 and 0 <= self.mix <= 1 and self.features >= 0):
            raise InputError("attacked and mix must be from 0 to 1, and features not below 0")


class Hardening(Loop):
    """Trains `model`, which must be as it was loaded. `others` and `pairs` are further attacks to learn from."""

    def __init__(
        self,
        model: Classifier,
        rival: Generator,
        recipe: HardeningRecipe,
        budget: Budget,
        others: Sequence[Generator] = (),
        pairs: Pairs | None = None,
        seed: int = 0,
        rank: int = 0,
        workers: int = 1,
    ) -> None:
        self.original = deepcopy(model).tuned(low_precision=True)
        super().__init__(recipe.batch, budget, self.original.device, seed, rank, workers)
        self.model, self.recipe, self.pairs, self.size = (
            model.trainable(self.device),
            recipe,
            pairs,
            rival.description.size,
        )
        assert model.network and self.original.network
        self.network = model.network
        # It stays in eval mode: a few thousand photos would only spoil BatchNorm's statistics.
        weights = [one.requires_grad_() for one in self.network.parameters() if one.is_floating_point()]
        groups = [{"params": [one], "size": max(float(one.detach().abs().mean()), 0.01)} for one in weights]
        self.optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        self._feature_layer = _last_feature_map(model, self.size)
        takes_window = model.takes_window(recipe.window) and not model.copies_for_windows
        self._views = Recipe(views=("window",), window=recipe.window if takes_window else 1, zoom=(0.65, 1.3), warp=0.1)
        own = replace(PRESETS["fast"].train, batch=recipe.batch, decay_share=0, warm_share=2 * _HEAD_START)
        self.rival = Training(rival, [self.original], replace(own, contrast=(0.1, 1)), budget, seed, rank, workers)
        generators = [rival, *(one.to(self.device) for one in others)]
        self._attack = RandomPerturbation(generators, share=1, eps=rival.description.eps, vary=recipe.vary)

    def step(self, photos: Tensor) -> Tensor:
        state, recipe = self.state, self.recipe
        head_start = _HEAD_START if recipe.attacked else 0
        if recipe.attacked and (state.progress < head_start or state.step % _ROUND == 0):
            self._train_rival(photos)
        progress = max(0, state.progress - head_start) / (1 - head_start)
        if state.progress < head_start:
            return torch.zeros((), device=self.device)
        for group in self.optimiser.param_groups:
            group["lr"] = recipe.learning_rate * group["size"] * min(0.05 + 20 * progress, 1 - progress)
        with self._draws_of_the_step():
            view, shown = self._batch(upload(photos, self.device))
            loss = self._loss(view, shown) * len(shown) / recipe.batch
            loss.backward()
        total = loss.detach()
        if self.workers > 1:
            for tensor in (total, *(one.grad for one in self.network.parameters() if one.grad is not None)):
                distributed.all_reduce(tensor)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return total

    def _train_rival(self, photos: Tensor) -> None:
        if self.state.progress >= _HEAD_START:
            self.rival.surrogates = [deepcopy(self.model).tuned(low_precision=True)]
        for _ in range(_ROUND if self.state.progress >= _HEAD_START else _ROUND // 2):
            self.rival.state.progress = self.state.progress
            self.rival.step(photos)
            self.rival.state.step += 1
        self.rival.generator.weights_changed()

    def _batch(self, photos: Tensor) -> tuple[views.View, Tensor]:
        """Clean views for the original, and the same with some of them attacked."""
        if self.pairs and self.state.step % 4 == 0:
            sources, samples = (upload(one, self.device) / 255 for one in self.pairs(self.state.step))
            chosen = torch.randint(len(sources), (len(photos),))
            is_attacked = upload(torch.rand(len(photos), 1, 1, 1) < self.recipe.attacked, self.device)
            return views.View(sources[chosen]), samples[chosen].where(is_attacked, sources[chosen])
        # Mirrored and blended, a few photos cover far more of what the original knows.
        mirrored, blended, share = upload(torch.rand(3, len(photos), 1, 1, 1), self.device)
        photos = photos.where(mirrored < 0.5, photos.flip(3)) / 255
        photos = photos.lerp(photos.roll(1, 0), share * (blended < self.recipe.mix) / 2)
        zoom = self._zoom_draw()
        (view,) = views.draw(photos, self.size, self._views, Difficulty(), False, zoom)
        count = int(self.recipe.attacked * len(photos) + torch.rand(()))
        pixels = (view.images[:count] * 255).round().byte()
        attacked = self._attack(pixels) / 255
        return view, torch.cat([attacked, view.images[count:]])

    def _loss(self, view: views.View, shown: Tensor) -> Tensor:
        with torch.no_grad(), _outputs_of(self.original, self._feature_layer) as wanted:
            goal = view.logits(view.images, self.original)
        with _outputs_of(self.model, self._feature_layer) as found:
            logits = view.logits(shown, self.model)
        ours, theirs = ((one / _TEMPERATURE).log_softmax(1).clamp(min=-1e4) for one in (logits, goal))
        loss = F.kl_div(ours, theirs, log_target=True, reduction="batchmean") * _TEMPERATURE**2
        if not found:
            return loss
        # A feature map says far more about each photo than its class does, which matters when photos are few.
        target = wanted[-1].float()
        return loss + self.recipe.features * F.mse_loss(found[-1].float(), target) / target.square().mean().clamp(1e-12)

    @torch.no_grad()
    def _score(self, held_out: Tensor | None) -> dict[str, float | None]:
        """How often it agrees with the original on the clean photo: under attack, and without one."""
        if held_out is None:
            return {"held_out": None}
        clean = views.centre(held_out, self.size)
        with self._draws_of_the_step():
            attacked, before = self._attack(clean), self.original.score(clean).prediction
        shares = ((self.model.score(one).prediction == before).float().mean().item() for one in (attacked, clean))
        return dict(zip(("held_out", "clean_agreement"), shares))

    def remarks(self) -> str:
        share = self.state.held_out
        return "" if share is None else f", {share:.0%} of held-out photos keep their class under attack"

    def weights(self) -> dict[str, Tensor]:
        """A state dict for the model as its owner has it."""
        own = unwrapped(self.network).state_dict()
        return {key: value.cpu().clone(memory_format=torch.contiguous_format) for key, value in own.items()}

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | prefixed(
            "rival", self.rival.tensors() | {"step": torch.tensor(self.rival.state.step)}
        )

    def restore(self, tensors: dict[str, Tensor]) -> None:
        own = taken("rival", tensors)
        self.rival.state.step = int(own.pop("step"))
        self.rival.restore(own)
        self.rival.generator.weights_changed()
        super().restore(tensors)


@torch.no_grad()
def _last_feature_map(model: Classifier, size: int) -> str | None:
    """The name of the last layer whose output still has places in it, as a CNN's map or a transformer's tokens do."""
    assert model.network
    names: list[str] = []

    def note(name: str) -> Callable[..., None]:
        def hook(module: nn.Module, inputs: object, output: object) -> None:
            if isinstance(output, Tensor) and output.ndim >= 3 and min(output.shape[1:3]) > 1:
                names.append(name)

        return hook

    layers = [(name, one) for name, one in model.network.named_modules() if not isinstance(one, torch.jit.ScriptModule)]
    hooks = [module.register_forward_hook(note(name)) for name, module in layers if name]
    model(torch.full((2, 3, size, size), 0.5, device=model.device))
    for hook in hooks:
        hook.remove()
    return names[-1] if names else None


@contextmanager
def _outputs_of(model: Classifier, layer: str | None) -> Iterator[list[Tensor]]:
    outputs: list[Tensor] = []
    if layer is None or model.network is None:
        yield outputs
        return
    with model.network.get_submodule(layer).register_forward_hook(lambda _, __, output: outputs.append(output.clone())):
        yield outputs
