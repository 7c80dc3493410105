"""The guide's FastAPI service, as printed, under uvicorn on a loopback port."""

import io
import socket
import threading
from contextlib import contextmanager

import pytest
import requests
import torch
from torchvision.transforms.functional import to_tensor

from tests.helpers.commands import read_code_blocks
from tests.helpers.equations import FP32_CPU
from tests.helpers.images import make_image
from tests.helpers.patterns import compute_statistics
from tta_methods import load_model
from tta_methods.models.checkpoint import save_model
from tta_methods.models.source_statistics import STATISTICS_ATTRIBUTE

uvicorn = pytest.importorskip("uvicorn")
parser = pytest.importorskip("prometheus_client.parser")
pytest.importorskip("fastapi")


@contextmanager
def start_service():
    (code,) = [text for _, text in read_code_blocks("docs/adapt-your-model.md") if "FastAPI(" in text]
    exec(code, namespace := {})
    server = uvicorn.Server(uvicorn.Config(namespace["app"], log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, requests.Session() as session:
        session.trust_env = False
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield lambda verb, path, **options: session.request(verb, url + path, timeout=60, **options)
        finally:
            server.should_exit = True
            thread.join()


def encode_image(seed):
    make_image(seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_service_predicts_exports_metrics_rolls_back_and_restarts(balanced_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SNAPSHOT_INTERVAL", "1e-9")
    model = load_model(balanced_checkpoint)
    images = torch.stack([to_tensor(make_image(seed)) for seed in range(32)])
    setattr(model, STATISTICS_ATTRIBUTE, compute_statistics(model, images, **FP32_CPU))
    save_model(model, tmp_path / "mine.safetensors")

    def predict_image(seed, **params):
        return send("POST", "/cameras/gate/predict", data=encode_image(seed), params=params).json()

    with start_service() as send:
        expected = [predict_image(seed) for seed in range(4)]
        snapshots = send("GET", "/cameras/gate").json()["snapshots"]
        assert len(snapshots) == 4
        assert send("POST", "/cameras/gate/predict", data=b"no image").status_code == 400
        assert send("POST", "/cameras/roof/predict", data=encode_image(0)).status_code == 404
        assert send("POST", "/cameras/gate/rollback", params={"snapshot": "unknown"}).status_code == 404

        families = parser.text_string_to_metric_families(send("GET", "/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        counts = {s.labels["camera"]: s.value for s in samples if s.name == "tta_images_total"}
        assert counts == {"gate": 4, "dock": 0, "yard": 0}
        assert sum(s.value for s in samples if s.name == "tta_class_fraction") == pytest.approx(1)
        assert [s.value for s in samples if s.name == "tta_drift_alarm"] == [0, 0, 0]

        status = send("POST", "/cameras/gate/rollback", params={"snapshot": snapshots[0]}).json()["status"]
        assert status["loaded_state"].endswith(snapshots[0])
        assert predict_image(1) == expected[1]
    with start_service() as send:
        assert send("GET", "/cameras/gate").json()["status"]["loaded_state"] == "states/gate.safetensors"
        assert predict_image(2, adapt=False) == predict_image(2) == expected[2]
