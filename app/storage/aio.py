"""Linux kernel AIO through ctypes: hundreds of reads in flight from one thread, with no compiler."""

import ctypes
import errno
import os
import platform

import numpy as np

_DEPTH = 256
_SYSCALLS = {
    "x86_64": {"setup": 206, "destroy": 207, "getevents": 208, "submit": 209},
    "aarch64": {"setup": 0, "destroy": 1, "submit": 2, "getevents": 4},
}
# `struct iocb`, of which a read leaves the other fields zero, and `struct io_event`.
_REQUEST = np.dtype(
    {
        "names": ["tag", "fd", "address", "size", "offset"],
        "formats": ["<u8", "<u4", "<u8", "<u8", "<i8"],
        "offsets": [0, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
_EVENT = np.dtype([("tag", "<u8"), ("request", "<u8"), ("result", "<i8"), ("unused", "<i8")])


class KernelAio:
    """Reads batches through one kernel AIO context. Only one thread may use it at a time.

    The constructor raises OSError if the kernel or a sandbox does not offer AIO.
    """

    def __init__(self) -> None:
        if platform.machine() not in _SYSCALLS:
            raise OSError(errno.ENOSYS, "no AIO on this processor")
        self._numbers = _SYSCALLS[platform.machine()]
        self._syscall = ctypes.CDLL(None, use_errno=True).syscall
        self._syscall.restype = ctypes.c_long
        context = ctypes.c_ulong(0)
        self._call("setup", _DEPTH, ctypes.addressof(context))
        self._context = context.value

    def _call(self, name: str, *arguments: int) -> int:
        while (result := self._syscall(*map(ctypes.c_long, (self._numbers[name], *arguments)))) < 0:
            if (code := ctypes.get_errno()) != errno.EINTR:
                raise OSError(code, os.strerror(code))
        return result

    def read(
        self, fds: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, buffer: np.ndarray, places: np.ndarray
    ) -> np.ndarray:
        """Read `sizes[i]` bytes at `offsets[i]` of the file `fds[i]` into `buffer[places[i]:]`, for each `i`.

        Blocks until all are done. Returns the bytes that each read got, or minus its errno.
        """
        count = len(fds)
        requests = np.zeros(count, _REQUEST)
        requests["tag"], requests["fd"], requests["address"] = (np.arange(count), fds, buffer.ctypes.data + places)
        requests["size"], requests["offset"] = sizes, offsets
        pointers = requests.ctypes.data + _REQUEST.itemsize * np.arange(count, dtype=np.uint64)
        events = np.empty(count, _EVENT)
        next_pointer, next_event = pointers.ctypes.data, events.ctypes.data
        sent = done = 0
        while done < count:
            if room := min(_DEPTH - (sent - done), count - sent):
                sent += self._call("submit", self._context, room, next_pointer + 8 * sent)
            flying = sent - done
            least = flying if sent == count else (flying + 1) // 2
            done += self._call("getevents", self._context, least, flying, next_event + _EVENT.itemsize * done, 0)
        results = np.empty(count, np.int64)
        results[events["tag"]] = events["result"]
        return results

    def close(self) -> None:
        self._call("destroy", self._context)
