"""What every generator network offers."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from cgnc.devices import upload
from cgnc.errors import InputError

ImageIndex = Tensor | slice
"""For each sample, the row of its image."""
ONE_PER_IMAGE = slice(None)


def per_sample(per_image: Tensor, image_index: ImageIndex) -> Tensor:
    """Repeat each image's row for its samples. A single row is left as it is, since it broadcasts."""
    return per_image if len(per_image) == 1 else per_image[image_index]


class Network(nn.Module):
    """Maps images in [0, 1] and one slot each to perturbations in [-1, 1], in units of eps.

    A slot is a position in the generator's list of targets, and so a row of `text`. Slots stay on the CPU.
    `forward(images, slots, image_index)` makes sample i from `images[image_index[i]]`. Work that depends on the
    image alone is done once for all its samples.
    """

    cpu_batch = 8
    """Samples per inference call on a CPU: as many as keep the activations in cache."""

    text: Tensor
    conditions: Tensor

    def __init__(self, text: Tensor, conditions: Tensor, one_hot: bool = False) -> None:
        """`conditions` is what the layers see of each target: `text` again, or with `one_hot` a row of the identity."""
        super().__init__()
        self.register_buffer("text", text.clone())
        self.register_buffer("conditions", conditions.clone())
        self.one_hot = one_hot

    def condition(self, slots: Tensor) -> Tensor:
        return self.conditions[upload(slots, self.conditions.device)]

    def parameter_groups(self, rate: float, decay: float, steps_per_two_views: float) -> list[dict[str, Any]]:
        """For AdamW. The last argument is how many steps pass until each class has had two views, and at least 1."""
        return [{"params": list(self.parameters()), "lr": rate, "weight_decay": decay}]

    def prepare(self, images: Tensor) -> Sequence[Tensor]:
        """What is derived from each image with no weights, and so is the same for all networks of one architecture."""
        return [images]

    def draw(
        self,
        prepared: Sequence[Tensor],
        slots: Tensor,
        image_index: ImageIndex = ONE_PER_IMAGE,
        seeds: Sequence[str] = (),
    ) -> Tensor:
        """The rest of `forward`. The result may reach past the images' right and bottom edges.

        A network whose samples vary draws that from `seeds`, which has one for each sample.
        """
        return self(prepared[0], slots, image_index)

    def store_derived(self) -> None:
        """Store what inference derives from the trained weights. Training calls it before it scores, and at its end."""

    def frozen(self) -> "Network":
        """The same function as in eval mode, made fast for inference. Make it again after further training."""
        return deepcopy(self).eval().requires_grad_(False)

    def for_slot(self, slot: int) -> "Network":
        """A copy for one of its targets."""
        return self._single(self.text[slot : slot + 1], self.conditions[slot : slot + 1])

    def for_text(self, text: Tensor) -> "Network":
        """A copy for one new target, [1, 512], which starts from what this network knows."""
        self.require_text()
        return self._single(text.to(self.text), text.to(self.text))

    def require_text(self) -> None:
        if self.one_hot:
            raise InputError("A generator with a one-hot condition knows only the targets that it was trained on.")

    def _single(self, text: Tensor, condition: Tensor) -> "Network":
        network = deepcopy(self)
        network.text, network.conditions = text.clone(), condition.clone()
        return network
