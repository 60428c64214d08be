"""CLIP text embeddings: shipped for the ImageNet classes, encoded live for any other prompt.

`python -m cgnc.text` makes the shipped files again.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from cgnc.classes import DATA, imagenet
from cgnc.errors import InputError, did_you_mean
from cgnc.hub import cached_first

# Plain "ViT-B-16" with "openai" weights lacks QuickGELU, and does not give the paper's vectors.
CLIP = "hf-hub:timm/vit_base_patch16_clip_224.openai"
WIDTH = 512
_SHIPPED = DATA / "imagenet_text.safetensors"


def authors_prompt(index: int) -> str:
    """The paper's prompt for an ImageNet class. It keeps the underscores, which moves the embedding."""
    return f"a photo of a {imagenet().names[index].replace(' ', '_')}"


def embed(prompts: Sequence[str]) -> Tensor:
    """Unit vectors, [len(prompts), 512]. CLIP is loaded only if a prompt is not among the shipped ones."""
    known = _shipped()
    if missing := [prompt for prompt in dict.fromkeys(prompts) if prompt not in known]:
        known = known | dict(zip(missing, encode(missing)))
    return torch.stack([known[prompt] for prompt in prompts])


@torch.no_grad()
def encode(prompts: Sequence[str], model_name: str = CLIP) -> Tensor:
    """Run CLIP's text tower."""
    import open_clip

    model = open_clip_model(model_name)
    tokens = cached_first(lambda: open_clip.get_tokenizer(_architecture_and_weights(model_name)[0]))(list(prompts))
    return torch.cat([model.encode_text(chunk, normalize=True) for chunk in tokens.split(64)])


def open_clip_model(name: str) -> Any:
    """`name` is hf-hub:REPO, ARCHITECTURE/WEIGHTS, or an architecture alone, for OpenAI's or else its first weights."""
    import open_clip

    architecture, weights = _architecture_and_weights(name)
    # open_clip only warns when weights that were trained with QuickGELU are loaded without it.
    quick = bool(weights and open_clip.get_pretrained_cfg(architecture, weights).get("quick_gelu"))
    return cached_first(
        lambda: open_clip.create_model(architecture, weights, force_quick_gelu=quick, require_pretrained=True)
    ).eval()


def _architecture_and_weights(name: str) -> tuple[str, str | None]:
    import open_clip

    if ":" in name:
        return name, None
    architecture, _, weights = name.partition("/")
    known = open_clip.list_pretrained_tags_by_model(architecture)
    if not known or weights not in ("", *known):
        names = [f"{model}/{tag}" for model, tag in open_clip.list_pretrained()]
        raise InputError(f"open_clip has no weights called {name!r}.{did_you_mean(name, names)}")
    return architecture, weights or ("openai" if "openai" in known else known[0])


@cache
def common_direction() -> Tensor:
    """The mean embedding of "a photo of a ..." over the ImageNet classes."""
    return embed([*map(imagenet().prompt, range(len(imagenet())))]).mean(0)


@cache
def _shipped() -> dict[str, Tensor]:
    return dict(zip(_shipped_prompts(), torch.nn.functional.normalize(load_file(_SHIPPED)["text"].float())))


def _shipped_prompts() -> list[str]:
    classes = range(len(imagenet()))
    return list(dict.fromkeys([*map(imagenet().prompt, classes), *map(authors_prompt, classes)]))


def _write_shipped() -> None:
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    rows = [
        (wnid, info.label_name_to_description(wnid), info.label_name_to_description(wnid, detailed=True))
        for wnid in info.label_names()
    ]
    # The definition is kept only where it tells two classes of one name apart.
    first = [lemmas.split(", ")[0].lower() for _, lemmas, _ in rows]
    lines = [f"{w}\t{lemmas}\t{gloss if first.count(n) > 1 else n}\n" for (w, lemmas, gloss), n in zip(rows, first)]
    (DATA / "imagenet_classes.tsv").write_text("".join(lines), "utf-8")
    save_file({"text": encode(_shipped_prompts()).half()}, _SHIPPED, metadata={"model": CLIP})


if __name__ == "__main__":
    _write_shipped()
