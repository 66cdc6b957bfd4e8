"""Atomic writing of output files: no input is overwritten, and a failure changes no file.

A file is written to a temporary file in its destination's directory, and then renamed. A pipe, a
device or a descriptor such as `/dev/stdout` cannot be replaced, and is written directly.
"""

import errno
import os
import shutil
import stat
import sys
from collections.abc import Generator, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from memplan.errors import MemplanError
from memplan.temporary_files import TemporaryFile, delete_stale_files

AnyPath = str | os.PathLike[str]
Content = bytes | Sequence[bytes | memoryview]
"""The bytes of a file, or a sequence of chunks that are written without being concatenated."""
_STDOUT = 1


def check_outputs(outputs: Iterable[AnyPath], inputs: Iterable[AnyPath]) -> None:
    """Raises if one of `outputs` is not writable, or is the same file as an input or another
    output.

    Standard output counts as an output. `inputs` is iterated only if an output already exists.
    """
    output_names: dict[Hashable, str] = {}
    overwrites_file = False
    destinations = [_Destination(path) for path in outputs]
    with suppress(OSError):  # it may be closed
        if stat.S_ISREG((stdout_status := os.fstat(_STDOUT)).st_mode):
            overwrites_file = True
            if all(destination.descriptor != _STDOUT for destination in destinations):
                output_names[_get_file_id(stdout_status)] = "standard output"
    for destination in (destination for destination in destinations if destination.is_file):
        if destination.identity in output_names:
            problem = f"this output is the same file as {output_names[destination.identity]}"
            raise MemplanError(f"{problem}: use a different path for each", destination.name)
        output_names[destination.identity] = destination.name
        overwrites_file |= destination.status is not None
    for path in inputs if overwrites_file else ():
        with suppress(OSError):  # the reader of this input reports the error
            if name := output_names.get(_get_file_id(os.stat(path))):
                problem = f"writing it would destroy the input {os.fspath(path)}"
                raise MemplanError(f"{problem}: choose another output", name)


def is_stream(path: AnyPath) -> bool:
    """Returns whether `path` is a pipe, a device or a descriptor, which is written directly."""
    return not _Destination(path).is_replaced


def is_standard_output(path: AnyPath) -> bool:
    return _Destination(path).descriptor == _STDOUT


def write_atomically(path: AnyPath, content: Content, mode: int = 0o666) -> None:
    write_files_atomically({path: content}, mode)


def write_files_atomically(contents: Mapping[AnyPath, Content], mode: int = 0o666) -> None:
    """Writes all files in `contents`, or none. An `OSError` names the path that the caller passed.

    A new file gets `mode` less the umask. An existing file keeps its mode.
    """
    outputs = {_Destination(path): content for path, content in contents.items()}
    files = [destination for destination in outputs if destination.is_replaced]
    with ExitStack() as locks, ExitStack() as rollback:
        for destination in files:
            delete_stale_files(destination.directory)
            locks.callback(destination.temporary_file.unlock)
            locks.callback(destination.backup.unlock)
            rollback.callback(destination.temporary_file.delete)
            destination.write_temporary_file(outputs[destination], mode)
        for destination in (destination for destination in outputs if not destination.is_replaced):
            destination.write_directly(outputs[destination])
        # All old files move first, so that a killed process leaves no old file beside a new one.
        for destination in files if len(files) > 1 else ():
            with _report_errors_as(destination.name):
                if destination.status:
                    destination.backup.move_from(destination.path)
                    rollback.callback(os.replace, destination.backup.path, destination.path)
                else:
                    rollback.callback(_try_remove_file, destination.path)
        for destination in files:
            with _report_errors_as(destination.name):
                os.replace(destination.temporary_file.path, destination.path)
        rollback.pop_all()
        for destination in files:
            destination.backup.delete()


@contextmanager
def create_output_directory(directory: Path) -> Generator[None]:
    """Creates `directory` and its parents, and removes the new ones if the block raises."""
    with ExitStack() as rollback:
        for path in (*reversed(directory.parents), directory):
            with _report_errors_as(str(directory)), suppress(FileExistsError):
                if not path.is_dir():
                    path.mkdir()
                    rollback.callback(_remove_if_empty, path)
        with _report_errors_as(str(directory)):
            if not stat.S_ISDIR(directory.stat().st_mode):
                raise OSError(errno.ENOTDIR, "expected a directory, but this is a file")
        yield
        rollback.pop_all()


def write_stdout(content: str | bytes) -> None:
    """Writes `content` to standard output and flushes it.

    A full disk is then reported as an error of the command, and not during interpreter shutdown.
    """
    if sys.stdout is None:  # the descriptor is closed; `print` also ignores this
        return
    with _report_errors_as("standard output"):
        try:
            if isinstance(content, bytes):
                sys.stdout.buffer.write(content)
                sys.stdout.flush()
            else:
                print(content, end="", flush=True)
        except OSError:
            with suppress(OSError):
                sys.stdout.close()  # otherwise shutdown would retry the flush
            raise


class _Destination:
    """A resolved output path. The constructor raises `OSError` if the path is not writable."""

    def __init__(self, path: AnyPath) -> None:
        self.name = self.path = os.fspath(path)
        self.status: os.stat_result | None = None
        self.descriptor: int | None = None
        with _report_errors_as(self.name):
            with suppress(FileNotFoundError):
                self.status = os.stat(self.name)  # raises on a symbolic link loop
            self.is_file = self.status is None or stat.S_ISREG(self.status.st_mode)
            self._follow_links()
            if not self.is_file:  # a link to a pipe may end in a name that cannot be opened
                self.path = self.name
            self.directory = os.path.dirname(self.path) or os.curdir
            self.is_replaced = self.is_file and self.descriptor is None
            self._require_writable()
        self.temporary_file = TemporaryFile(self.directory, "part")
        self.backup = TemporaryFile(self.directory, "old")

    def _follow_links(self) -> None:
        """Resolves symbolic links in `path`, and stops at a file descriptor such as `/dev/fd/1`.

        The shell may have opened that descriptor for appending, so its file must not be replaced.
        """
        while True:
            directory, name = os.path.split(self.path)
            if name.isdecimal() and os.path.realpath(directory) == os.path.realpath("/dev/fd"):
                self.descriptor = int(name)
            if self.descriptor is not None or not os.path.islink(self.path):
                return
            self.path = os.path.join(directory, os.readlink(self.path))

    def _require_writable(self) -> None:
        if self.status and stat.S_ISDIR(self.status.st_mode):
            raise OSError(errno.EISDIR, "expected a file to write, but this is a directory")
        if self.descriptor is not None:
            os.fstat(self.descriptor)
            return
        if not self.name:
            raise OSError(errno.ENOENT, "expected a file to write, but its name is empty")
        if not os.path.isdir(self.directory):
            raise OSError(errno.ENOENT, f"the directory {self.directory} does not exist")
        # A rename needs only the directory's permission, so check the file's explicitly.
        if self.status and not (self.status.st_mode & 0o222 and os.access(self.path, os.W_OK)):
            raise OSError(errno.EACCES, "the file is read-only")
        if self.is_replaced and not os.access(self.directory, os.W_OK):
            raise OSError(errno.EACCES, f"the directory {self.directory} is read-only")

    @property
    def identity(self) -> Hashable:
        """A key that is equal for any two paths to the same file, whether or not it exists."""
        if self.status:
            return _get_file_id(self.status)
        return _get_file_id(os.stat(self.directory)), os.path.basename(self.path)

    def write_directly(self, content: Content) -> None:
        with _report_errors_as(self.name):
            target = self.path if self.descriptor is None else os.dup(self.descriptor)
            with open(target, "wb") as stream:
                stream.writelines(_to_chunks(content))

    def write_temporary_file(self, content: Content, new_file_mode: int) -> None:
        """Writes `content` to the temporary file, with the owner and mode of the file that it
        replaces.
        """
        mode = 0o600 if self.status else new_file_mode
        with _report_errors_as(self.name), open(self.temporary_file.create(mode), "wb") as file:
            file.writelines(_to_chunks(content))
            file.flush()
            self.temporary_file.link(file.fileno())
            if old := self.status:
                new = os.fstat(file.fileno())
                with suppress(OSError):  # only root may change the owner
                    if new.st_gid != old.st_gid:
                        os.chown(self.temporary_file.path, -1, old.st_gid)
                    if new.st_uid != old.st_uid:
                        os.chown(self.temporary_file.path, old.st_uid, -1)
                shutil.copystat(
                    self.path, self.temporary_file.path
                )  # the mode and any access control list
                os.utime(self.temporary_file.path)


def _to_chunks(content: Content) -> Sequence[bytes | memoryview]:
    return [content] if isinstance(content, bytes) else content


def _get_file_id(status: os.stat_result) -> Hashable:
    return status.st_dev, status.st_ino


def _try_remove_file(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


@contextmanager
def _report_errors_as(filename: str) -> Generator[None]:
    """Re-raises an `OSError` from the block with `filename` as its file name."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, filename) from error
