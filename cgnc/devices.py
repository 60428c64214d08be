"""Which device and precision this machine runs best, with no flag to set."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_MOST_IN_A_GPU_BATCH = 64
_BYTES_PER_PIXEL = 1024
"""About what the paper's network or VGG-16 holds at once, without gradients."""
_GPU_MEMORY_SHARE = 0.1
"""Up to eight workers share a GPU."""


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def best_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the hardware computes in it. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def batch_size(device: torch.device, pixels: int, on_cpu: int) -> int:
    """How many images to take at once. Not by the free memory, since results vary with a batch's shape."""
    if device.type != "cuda":
        return on_cpu
    room = _GPU_MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory
    return max(1, min(_MOST_IN_A_GPU_BATCH, int(room / _BYTES_PER_PIXEL / pixels)))


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=best_dtype(device) == torch.bfloat16)


@contextmanager
def true_fp32() -> Iterator[None]:
    """cuDNN runs fp32 convolutions in TF32 unless told not to, which changes predictions."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move to `device` without making the host wait for the work queued there."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def device_name(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    return f"{name} in {'bf16' if best_dtype(device) == torch.bfloat16 else 'fp32'}"


def why_no_cuda() -> str | None:
    """What keeps torch from computing on a GPU here. None if nothing does."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA"
    try:
        torch.ones(1, device="cuda").sum().item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return f"torch, built for CUDA {torch.version.cuda}, says: {str(error).strip().splitlines()[0]}"
    return None
