"""The folder that `predict` writes. It holds one prediction's table and pages, and whatever else the user keeps there.

A page ends with the digests of its own files. That is how a later prediction tells those from the user's: a file that
was edited, renamed or copied elsewhere no longer matches, and is never deleted or replaced.
"""

import html
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import xxhash

from slidelake._util.console import log
from slidelake._util.outputs import file_name
from slidelake.errors import InputError, counted, some

SCORES_FILE = "predictions.csv"
_PAGE_FILE = "index.html"
_SLIDE_FILES = (".heatmap.png", ".top.png", ".geojson")
_OUR_HEADER = re.compile(rb"patient,prediction,.*,slides,slides_left_out,patches\n", re.DOTALL)
_UNSIGNED_END = "For research only, not for diagnosis.</p>\n</body>\n</html>"
_SIGNATURE = re.compile(rb"<!-- slidelake wrote: ([0-9a-f ]+) -->\n\Z")


def patient_folder(patient: str) -> str:
    """Name a patient's folder, so that it never takes the name of the table of scores."""
    return file_name(f"{patient} " if patient.lower() == SCORES_FILE else patient)


def require_room(out: Path, patients: Mapping[str, str]) -> None:
    """Check before any work that no file of the user's is in the way. `patients` gives each drawn slide's."""
    names = {Path(SCORES_FILE)}
    for slide, patient in patients.items():
        names.update(Path(patient_folder(patient), name) for name in _file_names([slide]))
    _require_free(out, names, _earlier_files(out))


def replace_prediction(out: Path, draft: Path) -> None:
    """Move a whole prediction in, in place of an earlier one.

    The table goes first and comes last, so wherever this stops, no page contradicts it.
    """
    pages = sorted(draft.glob(f"*/{_PAGE_FILE}"))
    pictures = [file for page in pages for file in page.parent.iterdir() if file != page]
    for page in pages:
        _sign(page)
    names = [file.relative_to(draft) for file in [*pages, *pictures, draft / SCORES_FILE]]
    earlier = _earlier_files(out)
    _require_free(out, names, earlier)
    for file in earlier:
        file.unlink(missing_ok=True)
    for name in names:
        (out / name).parent.mkdir(exist_ok=True)
        shutil.move(draft / name, out / name)
    ended = [file.parent for file in earlier if file.name == _PAGE_FILE and not file.exists()]
    for folder in ended:
        with suppress(OSError):  # the user's own files are in it
            folder.rmdir()
    if ended:
        listed = some(folder.name for folder in ended)
        log.info("Removed an earlier prediction's pages of %s: %s.", counted(len(ended), "patient"), listed)


def _require_free(out: Path, names: Iterable[Path], earlier: list[Path]) -> None:
    paths = [out / name for name in names]
    taken = {path for path in paths if path.exists()} - set(earlier)
    taken |= {path.parent for path in paths if path.parent.is_file()}
    if taken:
        raise InputError(
            f"predict would replace {some(sorted(taken), 3)}, which it did not write or which changed since. "
            "Move what you want to keep and delete the rest, or give --out another folder."
        )


def _earlier_files(out: Path) -> list[Path]:
    """List an earlier prediction's files in the order to delete them. A page follows its files, which it lists."""
    files = []
    with suppress(OSError), (out / SCORES_FILE).open("rb") as table:
        if _OUR_HEADER.match(table.read(1 << 16)):
            files.append(out / SCORES_FILE)
    for page in sorted(out.glob(f"*/{_PAGE_FILE}")):
        if not page.parent.is_symlink():  # nothing outside the folder is touched
            with suppress(OSError):
                files += sorted(_files_of(page), key=lambda file: file == page)
    return files


def _sign(page: Path) -> None:
    digests = [_digest(file, file.read_bytes()) for file in sorted(page.parent.iterdir())]
    with page.open("ab") as file:
        file.write(b"<!-- slidelake wrote: %s -->\n" % b" ".join(digests))


def _files_of(page: Path) -> list[Path]:
    """List the page and those of its files that are still as `predict` wrote them."""
    text = page.read_bytes()
    if not (signature := _SIGNATURE.search(text)):
        return _files_of_unsigned(page, text.decode(errors="replace"))
    contents = {file: file.read_bytes() for file in page.parent.iterdir() if file.name.endswith(_SLIDE_FILES)}
    contents[page] = text[: signature.start()]
    return [file for file, content in contents.items() if _digest(file, content) in signature[1].split()]


def _files_of_unsigned(page: Path, text: str) -> list[Path]:
    """The first release signed nothing, so its pages are known by their words, and their files by name and by age."""
    title = re.search(r"<h1>Patient (.*)</h1>", text)
    if not title or not text.endswith(_UNSIGNED_END) or patient_folder(html.unescape(title[1])) != page.parent.name:
        return []
    slides = map(html.unescape, re.findall(r"<h2>Slide (.*)</h2>", text))
    files = (page.with_name(name) for name in _file_names(slides))
    return [file for file in files if file.exists() and file.stat().st_mtime <= page.stat().st_mtime]


def _file_names(slides: Iterable[str]) -> list[str]:
    return [_PAGE_FILE, *(file_name(slide) + ending for slide in slides for ending in _SLIDE_FILES)]


def _digest(file: Path, content: bytes) -> bytes:
    place = f"{file.parent.name}/{file.name}".encode(errors="replace")
    return xxhash.xxh3_64_hexdigest(place + content).encode()
