"""Checking that a file system or an S3 server can keep two writers from overwriting each other."""

import errno
import os
import re
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import lance
import pyarrow as pa
from lance.commit import CommitConflictError

from slidelake._util import remote
from slidelake.data.store.table import cause_of
from slidelake.errors import InputError

_UNSUPPORTED = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV, errno.EMLINK)


def require_atomic_commits(root: str) -> None:
    """Refuse a place that cannot make a name only if it is free: by a hard link, or a conditional write."""
    if remote.is_remote(root):
        _require_conditional_writes(root)
    else:
        _require_hard_links(root)


def _require_conditional_writes(root: str) -> None:
    """Claim one version twice, and require the second to lose. Some servers ignore the condition."""
    uri = f"{root}/.probe-{uuid.uuid4().hex}"
    empty = pa.table({"probe": pa.array([], pa.int8())})
    options = remote.lance_options(uri)
    try:
        first = lance.write_dataset(empty, uri, storage_options=options)
        overwrite = lance.LanceOperation.Overwrite(empty.schema, [])
        for _ in range(2):
            lance.LanceDataset.commit(first, overwrite, read_version=first.version, max_retries=0)
    except CommitConflictError:
        return
    except (OSError, ValueError) as error:
        if not re.search("NotImplemented|501 Not Implemented", str(error)):
            raise OSError(f"{root} cannot be written to: {cause_of(error)}") from None
    finally:
        with suppress(OSError, ValueError):
            lance.LanceDataset.drop(uri, storage_options=options)
    raise InputError(
        f"The server of {root} does not keep to conditional writes (If-None-Match), so two writers could overwrite "
        "each other. Upgrade the server, or put the lake on another, or on a disk."
    )


def _require_hard_links(root: str) -> None:
    Path(root).mkdir(parents=True, exist_ok=True)
    if not os.access(root, os.W_OK):
        raise PermissionError(errno.EACCES, "The lake cannot be written to", root)
    with tempfile.TemporaryDirectory(prefix=".probe-", dir=root) as folder:
        first, second, name = (Path(folder, file) for file in ("first", "second", "name"))
        first.touch()
        second.touch()
        try:
            os.link(first, name)
            os.link(second, name)
        except FileExistsError:
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    raise InputError(
        f"{root} is on a file system without working hard links, such as exFAT or a mounted bucket, where two "
        "writers could overwrite each other. Put the lake on a local disk, NFS, Lustre or s3://."
    )
