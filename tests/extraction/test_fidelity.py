"""Real slides and real weights, through the command line and Ray, against plain OpenSlide and float32."""

import pytest
import timm

from benchmarks.plain import cosines, plain_vectors
from slidelake.encoders.catalogue import ENCODERS


def dinov2_small():
    import transformers

    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    return lambda images: model(images).pooler_output


@pytest.mark.ray
def test_stored_vectors_match_the_plain_way_at_their_coordinates(cli, lake, real_data, tmp_path):
    cmu, jpeg2000 = (real_data / "slides" / it for it in ("CMU-1-Small-Region.svs", "tcga-cr-7395-01a-01-ts1.svs"))
    assert cli("add-slides", "c", cmu, jpeg2000, "--mpp", 0.25).status == 0
    assert cli("embed", "c", "--extractor", "resnet18", "dinov2-small").status == 0
    references = {
        "resnet18": (timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval(), 0.985, 0.97),
        "dinov2-small": (dinov2_small(), 0.999, 0.995),
    }
    for name, (network, mean, least) in references.items():
        for path, extent in [(cmu, 257), (jpeg2000, 512)]:
            table = f"embeddings_{name.replace('-', '_')}"
            query = f"SELECT x, y, extent, embedding FROM {table} WHERE slide = $slide ORDER BY y, x"
            found = lake.sql(query, slide=path.stem).fetchall()
            assert len(found) > 25
            assert {row[2] for row in found} == {extent}
            plain = plain_vectors(network, ENCODERS[name], path, [row[:2] for row in found], extent)
            agreement = cosines([row[3] for row in found], plain)
            assert agreement.mean() >= mean, (name, path.name)
            assert agreement.min() >= least, (name, path.name)
