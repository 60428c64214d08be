"""Make the next items in a thread of their own, while the caller works on this one."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_END: Any = object()


def ahead[T](items: Iterator[T], count: int) -> Iterator[T]:
    """`items`, with up to `count` of them ready from now on. An error comes where its item would have."""
    thread = ThreadPoolExecutor(1)
    waiting = deque(thread.submit(next, items, _END) for _ in range(count))

    def taken() -> Iterator[T]:
        try:
            while (item := waiting.popleft().result()) is not _END:
                waiting.append(thread.submit(next, items, _END))
                yield item
        finally:
            thread.shutdown(wait=False, cancel_futures=True)

    return taken()
