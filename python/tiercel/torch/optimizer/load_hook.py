"""When `torch.load` has read a marked storage, it goes back to a file before the next is read.

Nobody knows by then which optimizer will get it: Lightning reads its checkpoint before it builds
one. So the file is mapped privately, which behaves as memory does, and `other_optimizers` sees to
it that only ours uses it.
"""

import ctypes
import functools
import weakref
from collections.abc import Callable

import torch

from tiercel import _engine
from tiercel.torch.optimizer import other_optimizers
from tiercel.torch.optimizer.spill import MARK, MOST_RESIDENT_BYTES, SpillFile, room_for
from tiercel.torch.optimizer.storage import Storage, default_folder

Restore = Callable[[torch.UntypedStorage, str], torch.UntypedStorage]

SMALLEST_SPILLED_BYTES = 2**16
SMALLEST_FILE_BYTES = 2**26


class _Loader:
    """Sees each storage that one `torch.load` reads, and decides where a marked one goes."""

    newest_storage: Callable[[], Storage | None] = staticmethod(lambda: None)

    def __init__(self, map_location: object) -> None:
        self._restore: Restore = _restorer_of_pytorch(map_location)
        self._is_callers_own = callable(map_location)
        self._file: SpillFile | None = None

    def __call__(self, storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        spilled = self._spill(storage) if _is_marked(storage) else None
        if spilled is None:
            return self._restore(storage, location)
        # The Trainer names its GPU, which the state would not fit.
        return self._restore(spilled, location) if self._is_callers_own else spilled

    def _spill(self, storage: torch.UntypedStorage) -> torch.UntypedStorage | None:
        size = storage.nbytes()
        content = memoryview((ctypes.c_char * size).from_address(storage.data_ptr()))[len(MARK) :]
        try:
            file = self._file_with_room(room_for(len(content)))
            offset, marked = file.allocate(len(content))
            file.put(offset, content)
        except OSError:
            return None  # The disk has no room, and memory may.
        if (offset + size) // MOST_RESIDENT_BYTES > offset // MOST_RESIDENT_BYTES:
            _engine.return_free_memory()  # The heap seldom reuses the storages that it got back.
        return marked.untyped_storage()

    def _file_with_room(self, needed: int) -> SpillFile:
        """Files double in size, since each stays open. What is not written takes no space."""
        file = self._file
        if file is None or file.used + needed > len(file):
            other_optimizers.give_them_copies()
            storage = _Loader.newest_storage()
            folder = storage.roomiest_folder() if storage else default_folder()
            capacity = max(needed, SMALLEST_FILE_BYTES, 2 * file.used if file else 0)
            file = self._file = SpillFile.create(folder, capacity, private=True)
        return file


def _is_marked(storage: torch.UntypedStorage) -> bool:
    return (
        storage.device.type == "cpu"
        and storage.nbytes() >= SMALLEST_SPILLED_BYTES
        # PyTorch's old format fills them last, and the heap may still hold a mark.
        and not hasattr(storage, "_torch_load_uninitialized")
        and ctypes.string_at(storage.data_ptr(), len(MARK)) == MARK
    )


def load_beside(storage: Storage) -> None:
    """Has `torch.load` use this optimizer's folders from now on."""
    _Loader.newest_storage = weakref.ref(storage)


# PyTorch's `register_package` is not asked when `map_location` is a function, as Lightning's is.
_restorer_of_pytorch = torch.serialization._get_restore_location


@functools.wraps(_restorer_of_pytorch)
def _restorer(map_location: object) -> Restore:
    return (
        _restorer_of_pytorch(map_location) if str(map_location) == "meta" else _Loader(map_location)
    )


torch.serialization._get_restore_location = _restorer
