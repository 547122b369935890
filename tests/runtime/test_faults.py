"""Losing workers, on one private Ray that declares two GPUs."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

import slidelake
from slidelake.errors import PartlyFailedError
from slidelake.runtime.connection import private_ray
from slidelake.workflows.study.train_job import train_on_cluster
from tests.runtime.cohort import SLIDES, assert_complete, predictions, vectors
from tests.runtime.processes import titled, wait_for
from tests.runtime.simulated import PATCHES, crash, hang, once, simulate

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module", autouse=True)
def two_gpus():
    with private_ray(num_cpus=2, num_gpus=2):
        yield


def patch_counts(lake):
    return {slide: len(rows) for slide, rows in vectors(lake).items()}


def test_slides_that_crash_or_hang_their_reader_cost_only_themselves(cohort, tmp_path, monkeypatch):
    killed_by_chance = once(crash, tmp_path / "killed")
    simulate(monkeypatch, {"P03": crash, "P04": hang, "P09": killed_by_chance})
    lake = cohort.lake(tmp_path / "lake")
    with pytest.raises(PartlyFailedError) as raised:
        lake.embed("c", cohort.encoder, timeout=2)
    assert raised.value.failures.keys() == {"c/P03", "c/P04"}
    assert "died" in raised.value.failures["c/P03"]
    assert "stood still" in raised.value.failures["c/P04"]
    assert (tmp_path / "killed").exists()
    assert patch_counts(lake) == {slide: PATCHES for slide in SLIDES if slide not in ("P03", "P04")}
    assert sorted(lake.sql("SELECT slide FROM failures").fetchall()) == [("P03",), ("P04",)]
    assert lake.check() == []


def test_two_jobs_embed_one_cohort_while_it_is_queried_and_compacted(cohort, tmp_path, monkeypatch):
    simulate(monkeypatch, dict.fromkeys(SLIDES, lambda: time.sleep(0.15)))
    lake, seen = cohort.lake(tmp_path / "lake"), set()
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(slidelake.open(lake.uri, gpus=1).embed, "c", cohort.encoder) for _ in range(2)]
        while not all(job.done() for job in jobs):
            counts = patch_counts(lake)
            assert set(counts.values()) <= {PATCHES}
            seen.add(len(counts))
            lake.compact()
    assert [job.result().slides for job in jobs] == [len(SLIDES)] * 2
    assert seen - {0, len(SLIDES)}, "no query fell within the embedding"
    assert patch_counts(lake) == dict.fromkeys(SLIDES, PATCHES)
    assert lake.check() == []


def test_a_study_is_undisturbed_by_an_embed_that_replaces_its_vectors(cohort, undisturbed, tmp_path, monkeypatch):
    lake, started, resumed = cohort.lake(tmp_path / "lake", ray=False), tmp_path / "started", tmp_path / "resumed"

    def pause():
        started.touch()
        while not resumed.exists():
            time.sleep(0.05)

    def train_once_it_has_finished(*arguments, **options):
        resumed.touch()
        assert embedding.result().slides == len(SLIDES)
        lake.compact()
        train_on_cluster(*arguments, **options)

    with ThreadPoolExecutor() as pool:
        with monkeypatch.context() as patch:  # its vectors are all ones: a study that read them would learn nothing
            simulate(patch, dict.fromkeys(SLIDES, pause))
            embedding = pool.submit(slidelake.open(lake.uri, gpus=1).embed, "c", cohort.encoder)
            wait_for(started.exists)
        monkeypatch.setattr("slidelake.workflows.study.train_job.train_on_cluster", train_once_it_has_finished)
        cohort.train(lake)
    assert patch_counts(lake) == dict.fromkeys(SLIDES, PATCHES)
    assert predictions(lake) == pytest.approx(undisturbed.predictions, abs=1e-3)
    assert lake.check() == []


def test_a_killed_train_worker_costs_only_the_fits_in_flight(cohort, undisturbed, tmp_path, caplog):
    grid = {"learning_rate": [0.001, 0.002, 0.003, 0.004], "epochs": 20}
    reference, lake = (cohort.lake(tmp_path / name, ray=False) for name in ("reference", "lake"))
    cohort.train(reference, **grid)
    lake.embed("c", cohort.encoder)
    fits = slidelake.open(lake.uri)._store["fits"]
    with ThreadPoolExecutor() as pool:
        training = pool.submit(cohort.train, slidelake.open(lake.uri), **grid)
        wait_for(lambda: training.done() or fits.read(["fit"]).num_rows, pause=0.02)
        titled("ray::RayTrainWorker", psutil.Process())[0].kill()
    training.result()
    assert "A training worker was lost" in caplog.text
    keys = fits.read(["fit"])["fit"].to_pylist()
    assert len(keys) == len(set(keys)), "a finished fit was trained again"
    assert predictions(lake) == pytest.approx(predictions(reference), abs=1e-3)
    assert_complete(lake, undisturbed.vectors)


def test_a_model_s_own_error_ends_the_job_at_once(cohort, tmp_path, monkeypatch, caplog):
    def with_a_faulty_loss(store, groups, *arguments, **options):
        class Faulty(type(groups[0].source.task)):
            def batch_loss(self, outputs, *_):
                return outputs.view(7, 11, 13)

        task = Faulty(**groups[0].source.task.model_dump())
        faulty = [replace(group, source=replace(group.source, task=task)) for group in groups]
        train_on_cluster(store, faulty, *arguments, **options)

    monkeypatch.setattr("slidelake.workflows.study.train_job.train_on_cluster", with_a_faulty_loss)
    lake = cohort.lake(tmp_path / "lake", ray=False)
    lake.embed("c", cohort.encoder)
    with pytest.raises(RuntimeError, match=r"(?s)fault in the model.*shape '\[7, 11, 13\]' is invalid"):
        cohort.train(slidelake.open(lake.uri))
    assert "was lost" not in caplog.text
