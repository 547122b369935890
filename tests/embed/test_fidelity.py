"""Real slides and real weights, through the command line and Ray, against plain OpenSlide and float32."""

import pytest
import tifffile
import timm

from benchmarks.plain import cosines, plain_vectors
from benchmarks.slides import write_slide
from slidelake.encoders.catalogue import ENCODERS


def dinov2_small():
    import transformers

    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    return lambda images: model(images).pooler_output


@pytest.mark.ray
def test_stored_vectors_match_the_plain_way_at_their_coordinates(cli, lake, real_data, tmp_path):
    slides = {real_data / "slides" / "CMU-1-Small-Region.svs": (257, 30)}  # each one's extent, and fewest patches
    true_40x = tifffile.imread(real_data / "slides" / "OS-1-detail.ome.tif")
    for codec, tile in [("jpeg-ycbcr", 240), ("jpeg2000-rgb", 512)]:
        slides[write_slide(tmp_path / f"{codec}.svs", true_40x, codec=codec, tile=tile)] = (512, 4)
    assert cli("add-slides", "c", *slides).status == 0
    assert cli("embed", "c", "--extractor", "resnet18", "dinov2-small").status == 0
    references = {
        "resnet18": (timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval(), 0.985, 0.97),
        "dinov2-small": (dinov2_small(), 0.999, 0.995),
    }
    for name, (network, mean, least) in references.items():
        for path, (extent, fewest) in slides.items():
            table = f"embeddings_{name.replace('-', '_')}"
            query = f"SELECT x, y, extent, embedding FROM {table} WHERE slide = $slide ORDER BY y, x"
            found = lake.sql(query, slide=path.stem).fetchall()
            assert len(found) >= fewest
            assert {row[2] for row in found} == {extent}
            plain = plain_vectors(network, ENCODERS[name], path, [row[:2] for row in found], extent)
            agreement = cosines([row[3] for row in found], plain)
            assert agreement.mean() >= mean, (name, path.name)
            assert agreement.min() >= least, (name, path.name)
