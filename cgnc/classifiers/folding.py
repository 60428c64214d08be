"""Fold BatchNorm into the convolution before it, in any frozen network."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights


def fold_batch_norm(model: nn.Module, example: Callable[[], Tensor]) -> None:
    """Fold in place. `example` runs the model once, in eval mode, on an input that requires a gradient.

    A pair is folded only if that run shows that each module is called once and that nothing else reads
    the convolution's output. Module order alone would break pre-activation and dense networks.
    """
    outputs: dict[Any, nn.Module] = {}
    inputs: dict[str, Any] = {}
    calls: Counter[nn.Module] = Counter()
    names = {module: name for name, module in model.named_modules()}

    def record(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        calls[module] += 1
        if isinstance(module, nn.BatchNorm2d):
            inputs[names[module]] = args[0].grad_fn
        elif output.grad_fn is not None:
            outputs[output.grad_fn] = module

    # Subclasses of Conv2d may standardise their weights on the fly, so only plain ones are taken.
    watched = [m for m in names if type(m) in (nn.Conv2d, nn.ConvTranspose2d) or _is_plain_norm(m)]
    hooks = [module.register_forward_hook(record) for module in watched]
    with torch.inference_mode(False), torch.enable_grad():
        readers = _count_readers(example())
    for hook in hooks:
        hook.remove()

    for name, node in inputs.items():
        conv: Any = outputs.get(node)
        norm: Any = model.get_submodule(name)
        if conv is None or readers[node] != 1 or calls[conv] != 1 or calls[norm] != 1:
            continue
        conv.weight, conv.bias = fuse_conv_bn_weights(
            *(conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias),
            transpose=isinstance(conv, nn.ConvTranspose2d),
        )
        # timm's BatchNormAct2d carries the activation that follows it.
        model.set_submodule(name, getattr(norm, "act", nn.Identity()))


def _is_plain_norm(module: nn.Module) -> bool:
    return type(module).__name__ in ("BatchNorm2d", "BatchNormAct2d") and module.running_mean is not None


def _count_readers(output: Tensor) -> Counter[Any]:
    readers: Counter[Any] = Counter()
    waiting = [output.grad_fn] if output.grad_fn else []
    while waiting:
        for node, _ in waiting.pop().next_functions:
            readers[node] += 1
            if node is not None and readers[node] == 1:
                waiting.append(node)
    return readers
