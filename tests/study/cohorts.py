"""Small synthetic cohorts, imported as vectors."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.training.planted import planted_patients


def write_vectors(path, vectors):
    path.parent.mkdir(parents=True, exist_ok=True)
    places = np.arange(len(vectors))
    pq.write_table(pa.table({"embedding": list(vectors), "x": 256 * (places % 5), "y": 256 * (places // 5)}), path)


def add_cohort(lake, folder, cohort, *, count=40, extractors=("a",), seed=0, prefix=None):
    """Returns its patients' names. Each has an HRD score, a site and a censored survival time."""
    patients, shares = planted_patients(count, seed=seed)
    names = [f"{prefix or cohort}-{number:02}" for number in range(count)]
    for noise, extractor in enumerate(extractors):
        for name, vectors in zip(names, patients, strict=True):
            blurred = vectors + noise * np.random.default_rng([seed, noise]).normal(size=8).astype(np.float16)
            write_vectors(folder / cohort / extractor / f"{name}.parquet", blurred)
        lake.import_features(cohort, folder / cohort / extractor, extractor=extractor, mpp=0.5)
    labels = {
        "patient": names,
        "HRD": (80 * shares**2).round(),
        "hospital": [f"h{number % 8}" for number in range(count)],
        "OS_MONTHS": 120 - 110 * shares,
        "OS_STATUS": ["0:LIVING" if number % 4 == 0 else "1:DECEASED" for number in range(count)],
    }
    pq.write_table(pa.table(labels), folder / f"{cohort}.parquet")
    lake.add_labels(cohort, folder / f"{cohort}.parquet")
    return names
