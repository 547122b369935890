"""Local paths and `s3://` objects behind one interface."""

import functools
import logging
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TypeVar

from pyarrow import fs

from slidelake._util.outputs import replacing
from slidelake.errors import InputError

T = TypeVar("T")

_Settings = frozenset[tuple[str, str]]

S3 = "s3://"
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")  # those that Lance heeds
_PATIENCE_S = 300
_NOTICE_S = 30
# Arrow and Lance raise one type for every cause.
_OUTAGE = re.compile(
    r"NETWORK_CONNECTION|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|SLOW_DOWN|REQUEST_TIMEOUT|HTTP status 5\d\d"
    r"|error sending request|body error|error decoding response body|timed out|status code: (5\d\d|429)"
)
_DENIAL = re.compile(r"ACCESS_DENIED|status code: 40[013]|Permission denied|Too many open files")


def is_remote(uri: str) -> bool:
    """Return whether a URI is on S3."""
    return uri.startswith(S3)


def resolve(place: str | os.PathLike[str]) -> str:
    """Return an absolute path or an S3 URI, which means the same to every process."""
    text = os.fspath(place)
    if not text or (is_remote(text) and not text.removeprefix(S3).partition("/")[0]):
        raise InputError(f"{text!r} names no {'bucket' if text else 'file or folder'}. Is a variable unset?")
    if is_remote(text):
        # Without keys, S3 clients would ask the cloud's metadata address for some.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        if (_endpoint(_settings()) or "").startswith("http://"):
            os.environ.setdefault("AWS_ALLOW_HTTP", "true")  # Lance wants to be told twice
        return text.rstrip("/")
    if "://" in text:
        raise InputError(f"{text} is neither a path nor an s3:// URI. Mount it, or copy it to one of those.")
    return os.path.abspath(Path(text).expanduser())  # noqa: PTH100 (drops `..` but keeps links' names)


def filesystem(uri: str) -> tuple[fs.FileSystem, str]:
    """Return the Arrow file system that holds a URI, and its path there."""
    uri = resolve(uri)
    if not is_remote(uri):
        return fs.LocalFileSystem(), uri
    return _s3(_region(uri), _settings()), uri.removeprefix(S3)


def lance_options(uri: str) -> dict[str, str] | None:
    """Return the storage options that Lance cannot take from the environment."""
    return {"aws_region": _region(uri)} if is_remote(uri) else None


def _settings() -> _Settings:
    """Return the AWS variables. Clients and regions are cached for as long as these stay the same."""
    return frozenset((name, value) for name, value in os.environ.items() if name.startswith("AWS_"))


def _endpoint(settings: _Settings) -> str | None:
    return next(filter(None, map(dict(settings).get, _ENDPOINT_VARIABLES)), None)


@functools.lru_cache(8)
def _s3(region: str, settings: _Settings) -> fs.S3FileSystem:
    return fs.S3FileSystem(region=region, endpoint_override=_endpoint(settings), connect_timeout=10, request_timeout=60)


def _region(uri: str) -> str:
    return _bucket_region(uri.removeprefix(S3).partition("/")[0], _settings())


@functools.cache
def _bucket_region(bucket: str, settings: _Settings) -> str:
    """Ask the server for a bucket's region, which it gives even in a refusal. Buckets may differ in it."""
    import requests

    usual = dict(settings).get("AWS_REGION") or dict(settings).get("AWS_DEFAULT_REGION") or "us-east-1"
    endpoint = _endpoint(settings) or f"https://s3.{usual}.amazonaws.com"
    try:
        answer = requests.head(f"{endpoint.rstrip('/')}/{bucket}", timeout=10)
    except OSError:  # the request that follows will say what is wrong
        return usual
    return answer.headers.get("x-amz-bucket-region") or usual


def exists(uri: str) -> bool:
    """Return whether there is a file, folder or S3 prefix at a URI."""
    system, path = filesystem(uri)
    return system.get_file_info(path).type != fs.FileType.NotFound


def list_files(uri: str) -> list[fs.FileInfo]:
    """List the file at `uri`, or all those below it."""
    system, path = filesystem(uri)
    if (info := system.get_file_info(path)).is_file:
        return [info]
    below = system.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True))
    return sorted((info for info in below if info.is_file), key=lambda info: info.path)


def write_bytes(uri: str, content: bytes) -> None:
    """Write a file or an S3 object, whole or not at all."""
    if is_remote(uri):
        system, path = filesystem(uri)
        with system.open_output_stream(path) as stream:
            stream.write(content)
    else:
        with replacing(Path(uri)) as draft:
            draft.write_bytes(content)


def with_data(name: str) -> list[str]:
    """Return a file's name and, for an MRXS or a VSI slide, that of the folder which holds its pixels."""
    folder, slash, file = name.rpartition("/")
    stem, _, suffix = file.rpartition(".")
    data = {"mrxs": stem, "vsi": f"_{stem}_"}.get(suffix.lower())
    return [name, folder + slash + data] if data else [name]


@contextmanager
def local_copy(uri: str) -> Iterator[Path]:
    """Yield a local file itself, or a temporary copy of an S3 object or prefix."""
    if not is_remote(uri):
        yield Path(uri)
        return
    system, path = filesystem(uri)
    with tempfile.TemporaryDirectory(prefix=f"{_copies_prefix()}{os.getpid()}-") as folder:
        for source in with_data(path):
            for file in [info.path for info in list_files(S3 + source)] or [source]:
                if ".." in (name := PurePosixPath(file).relative_to(PurePosixPath(path).parent)).parts:
                    raise OSError(f"{S3}{file} has `..` in its name")
                (copy := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
                fs.copy_files(file, str(copy), source_filesystem=system, chunk_size=16 << 20)
        yield Path(folder, PurePosixPath(path).name)


def sweep_copies() -> None:
    """Delete the temporary copies of this machine's processes that were killed."""
    import psutil

    for folder in Path(tempfile.gettempdir()).glob(f"{_copies_prefix()}*"):
        owner = folder.name.removeprefix(_copies_prefix()).partition("-")[0]
        if owner.isdigit() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(folder, ignore_errors=True)


def _copies_prefix() -> str:
    return f"slidelake-{socket.gethostname()}.pid"


def is_outage(error: Exception) -> bool:
    """Return whether the object store could not be reached, as opposed to refusing the request."""
    return bool(_OUTAGE.search(str(error)))


def is_out_of_reach(error: Exception) -> bool:
    """Return whether a read failed for a cause that says nothing about the data."""
    return is_outage(error) or bool(_DENIAL.search(str(error)))


def patiently(action: Callable[[], T], uri: str) -> T:
    """Retry an action for a few minutes while the object store is down. Doing it twice must be harmless."""
    notice = time.monotonic()
    deadline = notice + _PATIENCE_S
    while True:
        try:
            return action()
        except OSError as error:
            if not (is_remote(uri) and is_outage(error)) or (now := time.monotonic()) >= deadline:
                raise
        if now >= notice:
            notice = now + _NOTICE_S
            logging.getLogger("slidelake").warning("%s does not answer. Trying for %.0f s more.", uri, deadline - now)
        time.sleep(2)
