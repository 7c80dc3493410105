import numpy as np
import torch

from tests.helpers.images import make_image
from tta_methods.diagnostics.prediction_cache import Features
from tta_methods.diagnostics.recording import FeatureRecorder, PredictionRecorder, SourceOutput
from tta_methods.inference.frames import UNKNOWN_VERSION, Frame, batch_frames


def record_batches(restore_at):
    """Record three batches, and move the state to new recorders before the batch `restore_at`."""
    generator = torch.Generator().manual_seed(0)
    frames = [Frame(str(seed), UNKNOWN_VERSION, np.asarray(make_image(seed))) for seed in range(6)]
    recorders = [PredictionRecorder(False, 0), FeatureRecorder()]
    for index, batch in enumerate(batch_frames(frames, 2, torch.device("cpu"))):
        if index == restore_at:
            state_dict = recorders[0].state_dict() | recorders[1].state_dict()
            recorders = [PredictionRecorder(False, 1), FeatureRecorder()]
            for recorder in recorders:
                recorder.load_state_dict(state_dict)
        source_logits, logits = torch.randn(2, 2, 3, generator=generator)
        outputs = [SourceOutput(source_logits, Features(source_logits.numpy(), logits.numpy())), logits]
        for recorder in recorders:
            recorder.on_batch_end(batch, outputs)
    predictions, features = recorders
    thumbnails = predictions.encode_thumbnails(["a", "b", "c"])
    return predictions.names, predictions.get_arrays(), features.get_features(), thumbnails


def test_recorders_resume_from_their_state_dict():
    expected = record_batches(restore_at=None)
    assert len(expected[0]) == len(expected[-1]) == 6
    np.testing.assert_equal(record_batches(restore_at=2), expected)
