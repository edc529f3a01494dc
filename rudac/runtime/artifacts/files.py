"""Reading and writing the files that a user names, which may be links, pipes or devices."""

import io
import os
import stat
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rudac.errors import ArtifactError

StrPath = str | os.PathLike[str]


@contextmanager
def _failure_to(verb: str, path: StrPath) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ArtifactError(f"cannot {verb} {path}: {getattr(error, 'strerror', None) or error}") from error


def open_to_read(path: StrPath) -> BinaryIO:
    """A file in which one can seek, so a pipe is read to its end. A device is refused, since it may have no end."""
    with _failure_to("read", path):
        mode = os.stat(os.fspath(path)).st_mode
        if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
            raise OSError("it is a device, not a file")
        return io.BytesIO(Path(path).read_bytes()) if stat.S_ISFIFO(mode) else open(path, "rb")


def read_file(path: StrPath) -> bytes:
    with open_to_read(path) as file, _failure_to("read", path):
        return file.read()


def identity(path: StrPath) -> Hashable:
    """What is equal for two names of one file, whether or not it exists yet."""
    with _failure_to("find", path):
        resolved = os.path.realpath(path)
        for name in path, resolved:
            with suppress(OSError):
                status = os.stat(name)
                return status.st_dev, status.st_ino
        return resolved


@contextmanager
def _partial_file(path: Path) -> Iterator[Path]:
    """A name for a file that will replace `path`. Whatever still has that name at the end is removed."""
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        yield partial
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, data: bytes) -> None:
    """For rudac's own files. A reader sees the old file or the new one, never part of one."""
    with _partial_file(path) as partial:
        partial.write_bytes(data)
        partial.replace(path)


def _descriptor(path: StrPath) -> int | None:
    """The open file that a name such as /dev/stdout stands for."""
    link = Path(path)
    while link.parent.resolve() != Path("/dev/fd").resolve():
        if not link.is_symlink():
            return None
        link = link.parent / link.readlink()
    return int(link.name)


def destination(path: StrPath) -> Path | int | str:
    """Where bytes for `path` go: the `Path` of a regular file to replace, or else a stream to `open`."""
    with _failure_to("write", path):
        if os.path.basename(path) in ("", ".", "..") or os.path.isdir(path):
            raise OSError("it names a folder, not a file")
        try:
            mode = os.stat(path).st_mode
        except FileNotFoundError:
            target = Path(path).resolve()
            return target.parent.resolve(strict=True) / target.name
        # A descriptor is written into even if a regular file is behind it, since a shell may be appending to that.
        if (descriptor := _descriptor(path)) is not None:
            return descriptor
        if stat.S_ISFIFO(mode) or stat.S_ISCHR(mode):
            return os.fspath(path)
        if not stat.S_ISREG(mode):
            raise OSError("it is a disk or a socket, not a file")
        if not os.access(path, os.W_OK):
            raise OSError("it is read-only")
        return Path(path).resolve()


def _write_like(old: Path, new: Path, data: bytes) -> None:
    """Write a new file, with the permissions and the owner of the one that it will replace."""
    with new.open("xb") as file:
        # There may be no old file, and only root can give a file away.
        with suppress(OSError):
            status = old.stat()
            new.chmod(stat.S_IMODE(status.st_mode))
            if hasattr(os, "chown"):
                os.chown(new, status.st_uid, status.st_gid)
        file.write(data)


def write_files(contents: Mapping[str, bytes]) -> None:
    """Write through links, and into pipes and devices. No regular file is replaced until all the bytes are written."""
    places = {path: destination(path) for path in contents}
    regular = {path: place for path, place in places.items() if isinstance(place, Path)}
    with ExitStack() as cleanup:
        partials = {path: cleanup.enter_context(_partial_file(place)) for path, place in regular.items()}
        for path, place in regular.items():
            with _failure_to("write", path):
                _write_like(place, partials[path], contents[path])
        for path, stream in places.items():
            if path not in regular:
                with _failure_to("write", path), open(stream, "wb", closefd=isinstance(stream, str)) as file:
                    file.write(contents[path])
        for path, place in regular.items():
            with _failure_to("write", path):
                partials[path].replace(place)


def cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rudac")
    return Path(os.path.expanduser(os.environ.get("RUDAC_CACHE_DIR") or default))
