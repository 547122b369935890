"""Local paths and `s3://` objects behind one interface."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TypeVar

from pyarrow import fs

from slidelake.errors import InputError
from slidelake.outputs import replacing

T = TypeVar("T")

S3 = "s3://"
_PATIENCE_S = 300


def is_remote(uri: str) -> bool:
    return uri.startswith(S3)


def resolve(place: str | os.PathLike[str]) -> str:
    """An absolute path or an S3 URI: what means the same to every process."""
    text = os.fspath(place)
    if is_remote(text):
        # Without keys, S3 clients would ask the cloud's metadata address for some.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        return text.rstrip("/")
    if "://" in text:
        raise InputError(f"{text} is neither a path nor an s3:// URI. Mount it, or copy it to one of those.")
    return os.path.abspath(Path(text).expanduser())  # noqa: PTH100 (drops `..` but keeps links' names)


def filesystem(uri: str) -> tuple[fs.FileSystem, str]:
    uri = resolve(uri)
    if not is_remote(uri):
        return fs.LocalFileSystem(), uri
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    endpoint = os.environ.get("AWS_ENDPOINT_URL")
    return fs.S3FileSystem(region=region, endpoint_override=endpoint), uri.removeprefix(S3)


def exists(uri: str) -> bool:
    system, path = filesystem(uri)
    return system.get_file_info(path).type != fs.FileType.NotFound


def list_files(uri: str) -> list[fs.FileInfo]:
    """The file at `uri`, or those below it."""
    system, path = filesystem(uri)
    if (info := system.get_file_info(path)).is_file:
        return [info]
    below = system.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True))
    return sorted((info for info in below if info.is_file), key=lambda info: info.path)


def write_bytes(uri: str, content: bytes) -> None:
    if is_remote(uri):
        system, path = filesystem(uri)
        with system.open_output_stream(path) as stream:
            stream.write(content)
    else:
        with replacing(Path(uri)) as draft:
            draft.write_bytes(content)


@contextmanager
def local_copy(uri: str) -> Iterator[Path]:
    """The file itself or, for an S3 object, a temporary copy."""
    if not is_remote(uri):
        yield Path(uri)
        return
    system, path = filesystem(uri)
    with tempfile.TemporaryDirectory(prefix="slidelake-") as folder:
        copy = Path(folder, PurePosixPath(path).name)
        fs.copy_files(path, str(copy), source_filesystem=system, chunk_size=16 << 20)
        yield copy


def patiently(action: Callable[[], T], uri: str) -> T:
    """Repeat an action on an object store that is away for a while. Doing it twice must be harmless."""
    deadline = time.monotonic() + (_PATIENCE_S if is_remote(uri) else 0)
    while True:
        try:
            return action()
        except OSError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(2)
