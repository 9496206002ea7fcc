"""Compiled kernels on disk.

Numba's own cache fails the import where no folder is writable, ignores a filled folder that is read-only, trips over
damaged files, and lets concurrent processes overwrite each other's entries through a shared index. Here each
specialisation is one checksummed file, named by everything that it depends on.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, compiler, serialize

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _folders() -> Iterator[Path]:
    """Where compiled kernels are looked for. They are written to the first folder that takes them."""
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR, "dimfold")
        return
    yield Path(__file__).with_name("__pycache__")
    import platformdirs

    yield platformdirs.user_cache_path("dimfold")


@functools.cache
def _source_digest(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()


class KernelCache(caching.NullCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _file_name(self, signature: Any, codegen: Any) -> str:
        sources = [_source_digest(Path(file).parent) for file in (__file__, self._function.__code__.co_filename)]
        build = (sys.implementation.cache_tag, numba.__version__, numba.config.BOUNDSCHECK, codegen.magic_tuple())
        key = repr((self._function.__module__, str(signature), sources, build))
        return f"{self._function.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        name = self._file_name(signature, target_context.codegen())
        for folder in _folders():
            with contextlib.suppress(OSError):
                content = (folder / name).read_bytes()
                checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
                if hashlib.sha256(payload).digest() == checksum:
                    return compiler.CompileResult._rebuild(target_context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        name = self._file_name(signature, compiled.codegen)
        payload = serialize.dumps(compiled._reduce())
        for folder in _folders():
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                draft = folder / f"{uuid.uuid4().hex}.draft"
                try:
                    draft.write_bytes(hashlib.sha256(payload).digest() + payload)
                    os.replace(draft, folder / name)
                finally:
                    draft.unlink(missing_ok=True)
                return
