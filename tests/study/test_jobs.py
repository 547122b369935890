"""Every file in jobs/, as it is and scaled down."""

import base64
import re
from pathlib import Path
from xml.etree import ElementTree

import pyarrow as pa
import pytest
import safetensors.torch
import timm
import torch
import yaml
from numpy.random import default_rng

import slidelake
from slidelake.data.store.store import Store
from slidelake.reports.results import Results
from slidelake.reports.study_page import study_page
from slidelake.runtime.connection import Resources
from slidelake.slides.synthetic import draw_slide, write_slide
from slidelake.workflows.embed.request import resolve
from slidelake.workflows.study.run_study import run_study
from slidelake.workflows.study.study_file import load_study

JOBS = sorted((Path(__file__).parents[2] / "jobs").glob("*.yaml"))
SMALL = {"epochs": 1, "batch_size": 8, "width": 8, "heads": 1, "depth": 1, "merge_width": 8, "blocks": 1, "clusters": 3}
SMALL |= {"pretraining_epochs": 1, "evaluation_bags": 1}
COHORTS = {"tcga-brca": 30, "tcga-luad": 12, "tcga-ucec": 12, "cptac-luad": 6, "cptac-ucec": 6}
SECTIONS = {
    "hrd-internal": ["Extractors", "averaged over attmil, sure", "auroc_tertiles, attmil", "extractors by"],
    "hrd-external": ["tcga-luad → cptac-luad"],
    "hrd-transfer": ["tcga-ucec → cptac-luad"],
    "hrd-upsampling": ["Upsampling", "error by target", "Tuned decision point"],
    "hrd-bag-size": ["Correlation with bag size"],
    "hrd-sampling": [": sampling"],
    "pathohr-similarities": ["similarity=tome", "censored before the horizon"],
    "pathohr-residuals": ["residual=false"],
    "pathohr-backbones": ["log-rank p", "events and", "reportedly pretrained on TCGA"],
    "pathohr-patch-size": ["Seconds a fit", "Memory, GB"],
}


def configurations(study):
    return study.configurations(study.task.read(pa.table({"target": [1], "time": [1], "event": [1]})).task)


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.stem)
def test_a_job_names_real_encoders_and_settings(job, tmp_path):
    study = load_study(job)
    assert study.name == job.stem
    wanted = [resolve(request, Store(str(tmp_path))) for request in study.extractors.values()]
    assert len(wanted) == len(study.extractor_names)
    models = [configuration.model for configuration in configurations(study).values()]
    assert models.count("linear") == len(wanted)
    assert job.stem != "hrd-internal" or len(models) - len(wanted) == 54


@pytest.fixture(scope="module")
def small_lake(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("jobs"), default_rng(0)
    options = {"img_size": 32, "embed_dim": 12, "depth": 1}
    for seed in range(2):
        torch.manual_seed(seed)
        state = timm.create_model("vit_tiny_patch16_224", num_classes=0, **options).state_dict()
        safetensors.torch.save_file(state, folder / f"{seed}.safetensors")
        record = {"name": f"tiny-{seed}", "architecture": "vit_tiny_patch16_224", "options": options, "input_px": 32}
        record |= {"weights": f"{seed}.safetensors", "pretrained_on": ["TCGA"]}
        (folder / f"{seed}.yaml").write_text(yaml.safe_dump(record))
    lake = slidelake.open(folder / "lake")
    for site, (cohort, count) in enumerate(COHORTS.items()):
        (folder / cohort).mkdir()
        rows = ["patient,HRD,OS_MONTHS,OS_STATUS"]
        for number in range(count):
            patient, share = f"TCGA-A{site}-{number:04}", (number + 1) / (count + 1)
            write_slide(folder / cohort / f"{patient}-01Z-00-DX1.svs", draw_slide(random, share, 512), mpp=0.7)
            rows.append(
                f"{patient},{80 * share**1.5:.0f},{120 - 110 * share:.1f},{['1:DECEASED', '0:LIVING'][number % 4 == 0]}"
            )
        (folder / f"{cohort}.csv").write_text("\n".join(rows))
        lake.add_slides(cohort, folder / cohort)
        lake.add_labels(cohort, folder / f"{cohort}.csv")
    return folder


def scaled_down(job, folder):
    study = yaml.safe_load(job.read_text())
    grid, requests = study["grid"], dict(list(study["extractors"].items())[:2])
    for seed, request in enumerate(requests.values()):
        recipe = request["recipe"] if isinstance(request["recipe"], dict) else {"preset": request["recipe"]}
        small = {"patch_px": recipe.get("patch_px", 256) // 4, "min_region_mm2": 0}
        request.update(encoder=str(folder / f"{seed}.yaml"), weights=None, recipe=recipe | small)
    grid["extractor"] = list(requests)
    if "bag_size" in grid:
        grid["bag_size"] = [4, 6] * (job.stem == "hrd-bag-size") + [8] + ["all"] * ("all" in grid["bag_size"])
    return (
        study
        | {"extractors": requests, "resamples": 100}
        | {key: small for key, small in [("folds", 2), ("seeds", [0])] if study.get(key)}
    )


@pytest.mark.ray
@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.stem)
def test_a_job_runs_from_slides_to_its_report(job, small_lake):
    study = scaled_down(job, small_lake)
    in_effect = {key for each in configurations(load_study(study)).values() for key in each.flat()}
    study["grid"] |= {key: value for key, value in SMALL.items() if key in in_effect}
    store = Store(str(small_lake / "lake"))
    resources = Resources(ray=job == JOBS[0])  # the first embeds and trains through Ray; the others save its seconds
    results = Results(store, run_study(store, load_study(study), resources, skip_failed=False))

    page = study_page(results)
    (small_lake / f"{job.stem}.html").write_text(page)  # to look at
    assert [text for text in SECTIONS[job.stem] if text not in page] == []
    assert ("<h2>Upsampling" in page) == (job.stem == "hrd-upsampling")
    figures = re.findall(r'src="([^"]*)"', page)
    assert figures
    for source in figures:
        assert ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))).tag.endswith(
            "svg"
        )
    assert set(results.leaderboard()["configuration"].to_pylist()) >= set(configurations(load_study(study)))
