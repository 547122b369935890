"""Small lakes, filled without an encoder."""

import zlib

import h5py
import numpy as np

from slidelake.data.ingest.slide_table import change_slides
from slidelake.data.store.store import Store, StoredExtractor, revision_of
from slidelake.data.store.vectors import as_matrix, slide_rows

DIM = 8
METHOD = {"method": {"mpp": 0.5, "patch_px": 224}, "extractor": {"encoder": {"name": "net"}}}


def vectors_of(slide, patches=5, dim=DIM):
    return np.random.default_rng(zlib.crc32(slide.encode())).standard_normal((patches, dim)).astype(np.float16)


def rows_of(slide, vectors, *, cohort="c", extractor="e", revision=None, **measures):
    """Slide `p1_a` is patient `p1`'s."""
    pixels = np.stack(np.divmod(np.arange(len(vectors), dtype=np.int32), 3), axis=1) * 100
    names = {"cohort": cohort, "patient": slide.partition("_")[0], "slide": slide, "extractor": extractor}
    counts = {"revision": revision or revision_of(cohort, slide), "extent": 100, "unreadable": 0, "background": 0}
    return slide_rows(vectors, pixels=pixels, microns=None, **names, **counts | measures)


def enter(store, slides, cohort="c", **columns):
    def edit(rows):
        for slide in slides:
            new = {"slide": slide, "patient": slide.partition("_")[0], "revision": revision_of(cohort, slide)}
            rows[slide] = rows.get(slide, new) | columns

    change_slides(store, cohort, edit)


def fill(uri, slides, *, cohort="c", extractor="e", gathered=False):
    """As `embed` would, with a fragment for each slide, or as `compact` leaves them. `slides` may give vectors."""
    slides = slides if isinstance(slides, dict) else {slide: vectors_of(slide) for slide in slides}
    store = Store(str(uri))
    store.register(StoredExtractor(extractor, next(iter(slides.values())).shape[1], False, METHOD))
    enter(store, slides, cohort)
    table = store.vectors(store.extractor(extractor))
    rows = [rows_of(slide, vectors, cohort=cohort, extractor=extractor) for slide, vectors in slides.items()]
    table.commit([table.stage(rows)] if gathered else [table.stage([it]) for it in rows])
    return store


def stored(lake, extractor="e"):
    """Each slide's vectors, through SQL."""
    rows = lake.sql(f"SELECT slide, embedding FROM embeddings_{extractor} ORDER BY slide, patch").to_arrow_table()
    names, matrix = np.array(rows["slide"]), as_matrix(rows["embedding"]) if len(rows) else None
    return {slide: matrix[names == slide] for slide in set(names)}


def assert_holds(lake, slides, extractor="e"):
    expected = slides if isinstance(slides, dict) else {slide: vectors_of(slide) for slide in slides}
    found = stored(lake, extractor)
    assert found.keys() == expected.keys()
    for slide, vectors in expected.items():
        np.testing.assert_array_equal(found[slide], vectors)


def write_h5(path, attributes=None, **arrays):
    """`attributes` are by dataset, with `/` for the root."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
        for node, values in (attributes or {}).items():
            file[node].attrs.update(values)
    return path


def add_labels(lake, folder, text, *, cohort="c", file="labels.csv", **options):
    (folder / file).write_text(text, encoding="utf-8")
    return lake.add_labels(cohort, folder / file, **options)


def race(uri, barrier, own):
    """Start a lake, then write shared slides, each with this writer's number of patches, and one of its own."""
    barrier.wait()
    for slide in ["shared_a", f"own{own}_a", "shared_b"]:
        fill(uri, {slide: np.full((own + 1, DIM), own, np.float16)})
