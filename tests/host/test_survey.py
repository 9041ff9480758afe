import os

import pytest

from ftmagic.host.secrets import scrubbed
from ftmagic.host.survey import host_memory, survey_host
from ftmagic.host.variables import single_process

MIG = """GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-aaa)
  MIG 3g.20gb     Device  0: (UUID: MIG-c7384736)
  MIG 1g.5gb+me   Device  1: (UUID: MIG-GPU-aaa/7/0)"""


@pytest.fixture
def pair_of_t4s(tmp_path, monkeypatch):
    script = tmp_path / "nvidia-smi"
    cards = "0, GPU-aaa, 535.54.03, 15360, Tesla T4\n1, GPU-bbb, 535.54.03, 15360, Tesla T4 B"
    script.write_text(f"#!/bin/sh\n[ $1 = -L ] && echo '{MIG}' || echo '{cards}'\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.usefixtures("pair_of_t4s")
@pytest.mark.parametrize(
    ("visible", "listed", "for_worker"),
    [
        (None, ["Tesla T4", "Tesla T4 B"], "0"),
        ("1,0", ["Tesla T4 B", "Tesla T4"], "1"),
        ("GPU-bbb", ["Tesla T4 B"], "GPU-bbb"),
        ("", [], ""),
        ("-1", [], ""),
    ],
)
def test_the_worker_gets_the_first_visible_gpu(monkeypatch, visible, listed, for_worker):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (survey_host().gpus, survey_host().driver) == (listed, "535.54.03")
    assert survey_host().gpu_bytes == (15 * 2**30 if listed else None)
    assert single_process(os.environ)["CUDA_VISIBLE_DEVICES"] == for_worker


@pytest.mark.usefixtures("pair_of_t4s")
@pytest.mark.parametrize(
    ("visible", "profile", "gigabytes"),
    [("MIG-c7384736", "3g.20gb", 20), ("MIG-GPU-aaa/7/0", "1g.5gb+me", 5)],
)
def test_a_mig_instance_is_a_gpu_of_its_own_size(monkeypatch, visible, profile, gigabytes):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert survey_host().gpus == [f"NVIDIA A100-SXM4-40GB MIG {profile}"]
    assert survey_host().gpu_bytes == pytest.approx(gigabytes * 1e9, rel=1e-3)


def test_only_launcher_variables_are_hidden():
    stray = {"LOCAL_RANK": "", "PMI_SIZE": "2", "ACCELERATE_MIXED_PRECISION": "fp16"}
    kept = {"HF_TOKEN": "t", "HF_ENDPOINT": "e", "RANKING": "1", "CUDA_VISIBLE_DEVICES": "3"}
    assert single_process(stray | kept) == kept


def test_a_containers_limit_counts(tmp_path):
    (tmp_path / "memory.max").write_text("1000\n")
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\n")
    assert host_memory(tmp_path) == (1000, 700)
    (tmp_path / "memory.max").write_text("max\n")
    assert host_memory(tmp_path)[0] > 2**30


def test_credentials_are_scrubbed():
    text = f"own-secret hf_{'a' * 34} https://me:pw@host/x Bearer abc.def.ghi true"
    environ = {"MY_TOKEN": "own-secret", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "true"}
    assert scrubbed(text, environ) == "*** *** https://***@host/x Bearer *** true"
