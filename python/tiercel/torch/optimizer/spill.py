"""Tensors that lie in a nameless file, so that a state dict may be larger than memory.

The storage of each starts with a mark. `torch.save` writes it out like any other byte, and
`load_hook` knows it again. Pages that were read count as resident until they are unmapped, which
can end a job, so whoever reads such a tensor unmaps it before going on to the next.
"""

import mmap
import os
import re
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

MARK = b"tiercel optimizer state".ljust(64, b"\0")
ALIGNMENT = len(MARK)
MOST_RESIDENT_BYTES = 2**24
WATCH_SECONDS = 0.01
# With the page that is read, the kernel maps neighbours up to a huge page away.
NEIGHBOURHOOD_BYTES = 2**21
# Without it, a private mapping that is larger than RAM is refused. Python names it from 3.13 on.
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
# The top bytes of the entries of /proc/self/pagemap for pages that are present and a file's.
PAGES_OF_FILE = re.compile(rb"[\xa0-\xbf]+")

_files: "list[weakref.ref[SpillFile]]" = []


class SpilledTensor(torch.Tensor):
    """Saves as a plain tensor, and stays where it is under `.to(device)`.

    `accelerate` does that to a whole state dict when it wraps an optimizer, which would fill a GPU.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if len(args) == 1 and not kwargs and isinstance(args[0], torch.device | str):
            return self
        return self.detach().to(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()


def room_for(content_bytes: int) -> int:
    return len(MARK) + -(-content_bytes // ALIGNMENT) * ALIGNMENT


class SpillFile(mmap.mmap):
    """Its tensors keep it open. Its space returns once they are gone, or the process is."""

    used: int
    address: int
    _descriptor: int
    _is_private: bool
    _being_saved: tuple[int, int]

    @staticmethod
    def create(folder: str, capacity: int, *, private: bool) -> "SpillFile":
        """What is written to the tensors of a `private` file goes to memory, as for any tensor."""
        flags = mmap.MAP_PRIVATE | MAP_NORESERVE if private else mmap.MAP_SHARED
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(capacity)
            spill = SpillFile(file.fileno(), capacity, flags)
            spill._descriptor = os.dup(file.fileno())
        spill.used, spill._is_private, spill._being_saved = 0, private, (0, 0)
        spill.address = torch.frombuffer(spill, dtype=torch.uint8, count=1).data_ptr()
        weakref.finalize(spill, os.close, spill._descriptor)
        watched = weakref.ref(spill, _files.remove)
        _files.append(watched)
        if not private:
            threading.Thread(target=_watch_other_readers, args=(watched,), daemon=True).start()
        return spill

    def allocate(self, content_bytes: int) -> tuple[int, torch.Tensor]:
        """The offset to put the content at, and the bytes of its storage."""
        start, self.used = self.used, self.used + room_for(content_bytes)
        self.put(start, MARK)
        count = len(MARK) + content_bytes
        marked = torch.frombuffer(self, dtype=torch.uint8, count=count, offset=start)
        # `torch.save` has no hook between storages, but asks each for its size as it gets to it.
        marked.untyped_storage().nbytes = partial(self._turn_to, start, count)
        return start + len(MARK), marked

    def put(self, offset: int, content: bytes | memoryview) -> None:
        """Writing to the mapping instead would end the process on a full disk."""
        rest = memoryview(content)
        while rest:
            written = os.pwrite(self._descriptor, rest, offset)
            rest, offset = rest[written:], offset + written

    def unmap(self, start: int, count: int) -> None:
        """The file keeps the content. Pages that a private mapping has written to stay."""
        end = min(start + count + NEIGHBOURHOOD_BYTES, len(self))
        start = max(start - NEIGHBOURHOOD_BYTES, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        if not self._is_private:
            self.madvise(mmap.MADV_DONTNEED, start, end - start)
            return
        # Some sandboxes have no pagemap. The kernel can still reclaim the pages there.
        with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            pagemap.seek((self.address + start) // mmap.PAGESIZE * 8)
            entries = pagemap.read(-((start - end) // mmap.PAGESIZE) * 8)
            for run in PAGES_OF_FILE.finditer(entries[7::8]):
                first, size = run.start() * mmap.PAGESIZE, len(run[0]) * mmap.PAGESIZE
                self.madvise(mmap.MADV_DONTNEED, start + first, size)

    def _turn_to(self, start: int, count: int) -> int:
        before, self._being_saved = self._being_saved, (start, count)
        self.unmap(*before)
        return count


def file_of(tensor: torch.Tensor) -> SpillFile | None:
    is_plain = type(tensor) is torch.Tensor or isinstance(tensor, SpilledTensor)
    if not is_plain or tensor.layout != torch.strided:
        return None
    for reference in _files.copy() if tensor.is_cpu else ():
        if (file := reference()) and 0 <= tensor.data_ptr() - file.address < len(file):
            return file
    return None


def done_reading(tensor: torch.Tensor) -> None:
    """Unmaps it, if it lies in such a file."""
    if file := file_of(tensor):
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        file.unmap(tensor.data_ptr() - file.address, max(last + 1, 0) * tensor.itemsize)


def _mapped_bytes() -> int:
    with open("/proc/self/statm") as counts:
        return int(counts.read().split()[2]) * mmap.PAGESIZE


def _watch_other_readers(watched: Callable[[], mmap.mmap | None]) -> None:
    """For code that gives no sign when it is done, such as `torch.distributed.checkpoint.load`.

    It can bound nothing, since a reader maps gigabytes a second and does not wait for it.
    """
    least = _mapped_bytes()
    while (mapping := watched()) is not None:
        start = time.thread_time()
        if (mapped := _mapped_bytes()) > least + MOST_RESIDENT_BYTES:
            mapping.madvise(mmap.MADV_DONTNEED)
            mapped = least = _mapped_bytes()
        least = min(least, mapped)
        del mapping
        time.sleep(max(WATCH_SECONDS, 4 * (time.thread_time() - start)))
