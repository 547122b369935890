"""The plain way to embed, as TRIDENT does it: the baseline for speed and the reference for fidelity."""

import os

import numpy as np
import openslide
import torch
from PIL import Image
from torchvision.transforms.functional import normalize, to_tensor


class Patches(torch.utils.data.Dataset):
    def __init__(self, encoder, path, corners, extent):
        self.encoder, self.path, self.corners, self.extent, self.slide = encoder, path, corners, extent, None

    def __len__(self):
        return len(self.corners)

    def __getitem__(self, number):
        self.slide = self.slide or openslide.open_slide(self.path)
        patch = self.slide.read_region(tuple(map(int, self.corners[number])), 0, (self.extent,) * 2).convert("RGB")
        patch = patch.resize((self.encoder.input_px,) * 2, Image.Resampling[self.encoder.interpolation.upper()])
        return normalize(to_tensor(patch), self.encoder.mean, self.encoder.std)


@torch.inference_mode()
def plain_vectors(network, encoder, path, corners, extent, *, workers=0, device="cpu", autocast=False):
    batches = torch.utils.data.DataLoader(Patches(encoder, path, corners, extent), 64, num_workers=workers)
    with torch.autocast("cuda", enabled=autocast):
        return torch.cat([network(batch.to(device)).float().cpu() for batch in batches]).numpy()


def plain_loop(network, encoder, path, corners, extent, device):
    """A new loader for each slide, on three quarters of the cores; float16 autocast on a GPU."""
    workers = max(1, len(os.sched_getaffinity(0)) * 3 // 4)
    options = {"workers": workers, "device": device, "autocast": device.type == "cuda"}
    return plain_vectors(network, encoder, path, corners, extent, **options)


def cosines(ours, reference):
    return torch.cosine_similarity(*(torch.from_numpy(np.array(it, np.float32)) for it in (ours, reference))).numpy()
