"""One peer embedding one slide with ResNet-18, in its own environment. `benchmarks.peers` runs this."""

import sys
import tempfile
import time

import timm
import torch
from torchvision.transforms import v2

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def lazyslide(workers):
    import lazyslide as zs

    network = timm.create_model("resnet18", num_classes=0).eval()
    steps = [v2.ToImage(), v2.Resize(224), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)]

    def embed(path):
        slide = zs.open_wsi(path, reader="openslide")
        zs.pp.find_tissues(slide)
        zs.pp.tile_tissues(slide, 256, mpp=0.5)
        options = {"transform": v2.Compose(steps), "device": DEVICE, "num_workers": workers, "pbar": False}
        return len(zs.tl.feature_extraction(slide, network, model_name="resnet18", return_features=True, **options))

    return embed


def slide2vec(workers):
    from hs2p import TilingConfig
    from slide2vec import ExecutionOptions, Model, PreprocessingConfig
    from slide2vec.encoders.base import TimmTileEncoder
    from slide2vec.encoders.registry import register_encoder

    mpp = 128 / 224  # it encodes tiles at the size that it reads them, so ask for the same 128 µm at 224 px
    facts = {"encode_dim": 512, "input_size": 224, "supports_variable_input_size": False, "patch_size": 32}

    @register_encoder("resnet18", supported_spacing_um=mpp, precision="fp32" if DEVICE == "cpu" else "fp16", **facts)
    class ResNet18(TimmTileEncoder):
        patch_size = (32, 32)  # it expects a transformer

        def __init__(self, *, output_variant=None):
            super().__init__("resnet18", output_variant=output_variant, pretrained=False)

    model = Model.from_preset("resnet18", device=DEVICE)
    tiling = TilingConfig(
        requested_spacing_um=mpp, requested_tile_size_px=224, tolerance=0.05, overlap=0.0, backend="openslide"
    )

    def embed(path):
        with tempfile.TemporaryDirectory() as folder:
            execution = ExecutionOptions(output_dir=folder, num_workers_per_gpu=workers)
            return len(model.embed_slide(path, preprocessing=PreprocessingConfig(tiling=tiling), execution=execution).x)

    return embed


if __name__ == "__main__":
    name, workers, small, large = sys.argv[1:]
    embed = {"lazyslide": lazyslide, "slide2vec": slide2vec}[name](int(workers))
    embed(small)
    started = time.perf_counter()
    print("\n", embed(large), time.perf_counter() - started)
