"""A user's own encoder, small enough to run in milliseconds."""

import safetensors.torch
import timm
import torch
import yaml

OPTIONS = {"img_size": 32, "patch_size": 8, "embed_dim": 40, "depth": 2, "num_heads": 2}


def tiny_network(seed=0):
    torch.manual_seed(seed)
    return timm.create_model("vit_tiny_patch16_224", num_classes=0, **OPTIONS).eval()


def tiny_record(folder, name="tiny", *, network=None, **settings):
    """The path of a YAML record, with its weights beside it."""
    safetensors.torch.save_file((network or tiny_network()).state_dict(), folder / f"{name}.safetensors")
    record = {"name": name, "architecture": "vit_tiny_patch16_224", "options": OPTIONS, "input_px": 32}
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(record | {"weights": f"{name}.safetensors"} | settings))
    return str(path)
