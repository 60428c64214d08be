"""Open the checkpoints that the CGNC authors publish."""

import pickle
import re
from typing import IO

import torch

from cgnc.classes import imagenet
from cgnc.errors import InputError
from cgnc.generators.generator import Description, Generator
from cgnc.text import authors_prompt

_RENAMES = {
    r"^module\.": "",
    r"^snlinear\.weight_orig": "purifier.linear.parametrizations.weight.original",
    r"^snlinear\.weight_([uv])": r"purifier.linear.parametrizations.weight.0._\1",
    r"^block1\.1": "encoder.stem",
    r"^block1\.2": "encoder.stem_norm",
    r"^block2": "encoder.down.0",
    r"^block3": "encoder.down.1",
    **{rf"^resblock{number + 1}\.block": f"decoder.blocks.{number}" for number in range(6)},
    r"^(decoder\.blocks\.\d)\.1": r"\1.first.0",
    r"^(decoder\.blocks\.\d)\.2": r"\1.first.1",
    r"^(decoder\.blocks\.\d)\.6": r"\1.second.0",
    r"^(decoder\.blocks\.\d)\.7": r"\1.second.1",
    r"^cross_att": "decoder.attention.",
    r"transformer_blocks\.0\.": "",
    "proj_in": "enter",
    "proj_out": "leave",
    "norm1": "self_norm",
    "norm3": "mlp_norm",
    r"attn1\.to_q": "query",
    r"attn1\.to_k": "key",
    r"attn1\.to_v": "value",
    r"attn1\.to_out\.0": "self_out",
    r"attn2\.to_v": "text_value",
    r"attn2\.to_out\.0": "text_out",
    r"ff\.net\.0\.proj": "mlp_in",
    r"ff\.net\.2": "mlp_out",
    r"^upsampl1": "decoder.up.0",
    r"^upsampl2": "decoder.up.1",
    r"^blockf\.1": "decoder.out",
}
# The fixed Gaussian, and the weights that a softmax over one key makes irrelevant.
_UNUSED = re.compile(r"alf_layer|norm2|attn2\.to_[qk]")


def import_checkpoint(
    file: IO[bytes], name: str, targets: tuple[int, ...], surrogates: dict[str, str | None], eps: int, size: int
) -> Generator:
    """A `paper` generator with the checkpoint's weights and the authors' prompts. `name` is for error messages."""
    try:
        state = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, IndexError, KeyError) as error:
        raise InputError(f"{name} is not a PyTorch file of plain weights: {str(error).split('.')[0]}.") from error
    prompts = tuple(map(authors_prompt, targets))
    recipe = {"imported": True}
    generator = Generator.create(
        Description("paper", imagenet(), targets, prompts, eps, size, {}, surrogates, None, recipe)
    )
    own = generator.network.state_dict()
    theirs = (
        {_rename(key): value for key, value in state.items() if not _UNUSED.search(key)}
        if isinstance(state, dict)
        else {}
    )
    for key in own.keys() - {"text", "conditions"}:
        if key not in theirs or theirs[key].squeeze().shape != own[key].squeeze().shape:
            raise InputError(f"{name} is not a CGNC checkpoint: it has no weights of the right shape for {key}.")
        own[key].copy_(theirs[key].view_as(own[key]))
    generator.network.eval()
    return generator


def _rename(key: str) -> str:
    for pattern, replacement in _RENAMES.items():
        key = re.sub(pattern, replacement, key)
    return key
