"""The public TCGA features, written out as STAMP files."""

import h5py
import numpy as np


def write_stamp_files(archive, folder):
    folder.mkdir(parents=True, exist_ok=True)
    arrays = dict(np.load(archive))
    for slide, vectors in zip(arrays["slide_id"], np.split(arrays["features"], arrays["offsets"][1:-1]), strict=True):
        with h5py.File(folder / f"{slide}.h5", "w") as file:
            file["feats"] = vectors
            file.attrs.update({"extractor": "hipt", "unit": "um", "feat_type": "tile"})
    return folder


def add_cohort(lake, data, name, scratch):
    archive = next((data / "features").glob(f"tcga_{name}_*.npz"))
    lake.import_features(f"tcga-{name}", write_stamp_files(archive, scratch / name), extractor="hipt")
    lake.add_labels(f"tcga-{name}", data / "labels" / "TCGA.HRD_withSampleID.txt")
