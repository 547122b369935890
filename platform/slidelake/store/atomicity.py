"""Whether a file system can give Lance what its commits rest on."""

import errno
import os
import tempfile
from pathlib import Path

from slidelake import remote
from slidelake.errors import InputError

_UNSUPPORTED = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV, errno.EMLINK)


def require_atomic_commits(root: str) -> None:
    """A commit makes a name only if it is free: by a hard link on disk, or by a conditional write on S3."""
    if remote.is_remote(root):
        return
    Path(root).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".probe-", dir=root) as folder:
        first, second, name = (Path(folder, it) for it in ("first", "second", "name"))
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
