"""TPT, VTE, ZERO, TDA, DOTA and BATCLIP against their equations, on the modules of `transformers`."""

import math
from collections import Counter, defaultdict

import pytest
import torch
from scipy.stats import ks_2samp
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import RandomResizedCrop

from tests.helpers.clip import create_tiny_clip
from tta_methods import InputError, create, create_zero_shot_classifier
from tta_methods.contract import make_random_batches
from tta_methods.methods.dota import ClassGaussians
from tta_methods.ops.confident_views import sample_views
from tta_methods.runtime.generator import Generator

CLASSES = ["dog", "sea turtle", "horse", "ox", "guitar"]


class Reference:
    """A tiny model of `transformers`, which pads all prompts to one length."""

    def __init__(self, family="CLIP"):
        self.model, self.processor = create_tiny_clip(family)
        self.model.requires_grad_(False)
        texts = [f"a photo of a {name}." for name in CLASSES]
        self.tokens = self.processor.tokenizer(
            texts, padding="max_length", max_length=64, return_tensors="pt"
        )

    def create_method(self, name, **settings):
        classifier = create_zero_shot_classifier(self.model, CLASSES, processor=self.processor)
        return create(name, classifier, device="cpu", **settings)

    def embed_images(self, images):
        config = self.processor.image_processor
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (config.image_mean, config.image_std))
        return self.model.get_image_features((images - mean) / std).pooler_output

    def embed_texts(self):
        return F.normalize(self.model.get_text_features(self.tokens["input_ids"]).pooler_output)

    def classify(self, features):
        scores = self.model.logit_scale.exp() * features @ self.embed_texts().T
        return scores + getattr(self.model, "logit_bias", 0)

    def list_view_features(self, images, view_count):
        generator = Generator(1)
        return [
            F.normalize(self.embed_images(sample_views(image, generator, view_count))) for image in images
        ]


def compute_entropy(probabilities):
    return -(probabilities * probabilities.log()).sum(-1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected.detach(), rtol=0, atol=2e-3)


@pytest.mark.parametrize(("family", "updates"), [("CLIP", 1), ("CLIP", 2), ("Siglip", 1)])
def test_tpt_matches_its_equations(family, updates):
    reference, (images,) = Reference(family), make_random_batches(2)
    actual = reference.create_method("tpt", views=8, selection_p=0.5, updates=updates, lr=0.05)(images)
    embedding = reference.model.text_model.embeddings.token_embedding
    for logits, features in zip(actual, reference.list_view_features(images, 8), strict=True):
        source_logits = reference.classify(features)
        confident = compute_entropy(source_logits.softmax(1)).argsort()[:4]
        context = embedding(
            reference.tokens["input_ids"][0, 1:10]
        ).requires_grad_()  # 9 letters after the start
        optimizer = torch.optim.AdamW([context], lr=0.05, weight_decay=0.01)

        def insert_context(_module, _inputs, tokens, context=context):
            return torch.cat([tokens[:, :1], context.expand(len(tokens), -1, -1), tokens[:, 10:]], dim=1)

        with embedding.register_forward_hook(insert_context):
            for _ in range(updates):
                optimizer.zero_grad()
                compute_entropy(reference.classify(features[confident]).softmax(1).mean(0)).backward()
                optimizer.step()
            assert_close(logits, reference.classify(features)[0])
        assert (logits - source_logits[0]).abs().max() > 0.05


def test_tpt_follows_a_class_subset():
    reference, (images,) = Reference(), make_random_batches(2)
    expected = reference.classify(F.normalize(reference.embed_images(images)))[:, [2, 0]]
    assert_close(reference.create_method("tpt", classes=["horse", "dog"]).predict(images), expected)


def test_vte_matches_its_equations():
    reference, (images,) = Reference(), make_random_batches(3)
    actual = reference.create_method("vte")(images)
    for logits, features in zip(actual, reference.list_view_features(images, 64), strict=True):
        confident = compute_entropy(reference.classify(features).softmax(1)).argsort()[:6]
        assert_close(logits, reference.classify(features[confident].mean(0)))


def test_zero_matches_its_equations():
    reference, (images,), tie_count = Reference(), make_random_batches(24), 0
    images = torch.cat([images[..., :16], images.flip(0)[..., 16:].flip(1)], dim=3)  # so that views disagree
    actual = reference.create_method("zero", views=14)(images)
    for logits, features in zip(actual, reference.list_view_features(images, 14), strict=True):
        view_logits = reference.classify(features)
        predictions = view_logits[compute_entropy(view_logits.softmax(1)).argsort()].argmax(1).tolist()
        votes = Counter(predictions[:4])
        top_classes = [label for label in votes if votes[label] == max(votes.values())]
        if len(top_classes) > 1:
            tie_count += 1
            votes.update([label for label in predictions[4:] if label in top_classes][:1])
        assert logits.exp().round().tolist() == [votes[label] for label in range(len(CLASSES))]
    assert tie_count


def test_tda_matches_its_equations():
    reference, batches = Reference(), make_random_batches(1, 7, 16)
    actual = torch.cat(list(map(reference.create_method("tda"), batches)))
    positive, negative = defaultdict(list), defaultdict(list)
    for logits, feature in zip(actual, F.normalize(reference.embed_images(torch.cat(batches))), strict=True):
        expected = reference.classify(feature)
        probabilities, label = expected.softmax(0), int(expected.argmax())
        entropy = float(compute_entropy(probabilities))
        positive[label] = sorted([*positive[label], (entropy, feature)])[:3]
        if 0.2 < entropy / math.log2(len(CLASSES)) < 0.5:
            negative[label] = sorted([*negative[label], (entropy, feature, probabilities > 0.03)])[:2]
        for cached_label, entries in positive.items():
            expected[cached_label] += 2 * sum((-5 * (1 - feature @ key)).exp() for _, key in entries)
        for entries in negative.values():
            expected -= 0.117 * sum((-(1 - feature @ key)).exp() * mask for _, key, mask in entries)
        assert_close(logits, expected)
    assert any(len(entries) == 2 for entries in negative.values())


def test_dota_matches_its_equations():
    reference = Reference()
    method = reference.create_method("dota", weight_per_sample=0.1)
    counts, means = torch.ones(5), torch.full((5, 16), 0.001)
    covariances = [0.002 * torch.eye(16)] * 5
    for images in make_random_batches(1, 1, 4, 1, 1):
        features = F.normalize(reference.embed_images(images))
        logits = reference.classify(features)
        precision = (0.9999 * sum(covariances) / 5 + 1e-4 * torch.eye(16)).inverse()
        scores = torch.stack([features @ precision @ mean - mean @ precision @ mean / 2 for mean in means], 1)
        assert_close(method(images), logits + min(0.1 * counts.mean(), 0.2) * scores)
        for label, weights in enumerate(logits.softmax(1).T):
            deviations, total = features - means[label], counts[label] + weights.sum()
            scatter = deviations.T @ weights.diag() @ deviations
            covariances[label] = (counts[label] * covariances[label] + scatter) / total
            means[label] = (counts[label] * means[label] + weights @ features) / total
            counts[label] = total
    assert 0.1 * counts.mean() > 0.2


def test_dota_refuses_covariances_past_its_memory_limit():
    with pytest.raises(InputError, match=r"15\.6 GiB"):
        ClassGaussians(1000, 2048, 0.002)


def test_batclip_matches_its_equations():
    reference, class_counts = Reference(), []
    method = reference.create_method("batclip", lr=0.01)
    norms = nn.ModuleList(module for module in reference.model.modules() if isinstance(module, nn.LayerNorm))
    optimizer = torch.optim.AdamW(norms.requires_grad_().parameters(), lr=0.01, weight_decay=0.01)
    for images in make_random_batches(16, 16, 16):
        embeddings, texts = reference.embed_images(images), reference.embed_texts()
        logits = reference.classify(F.normalize(embeddings))
        assert_close(method(images), logits)
        labels = logits.argmax(1)
        means = {label: embeddings[labels == label].mean(0) for label in set(labels.tolist())}
        alignment = sum(mean @ texts[label] for label, mean in means.items()) / len(means)
        pairs = [(first, second) for first in means for second in means if first != second]
        separation = sum(
            1 - F.cosine_similarity(means[first], means[second], dim=0) for first, second in pairs
        )
        loss = compute_entropy(logits.softmax(1)).mean() - alignment - separation
        assert_close(method.last_loss, loss)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        class_counts.append(len(means))
    assert max(class_counts) > 1 and min(class_counts) < len(CLASSES)


def test_sample_views_draws_the_crops_of_torchvision():
    ramp = (torch.arange(32) + 0.5) / 32
    image = torch.stack([ramp.expand(32, -1), ramp[:, None].expand(-1, 32)])  # a pixel holds its coordinates
    views = sample_views(image, Generator(0), 1001)
    assert views[0].equal(image)
    widths = 32 / 15 * (views[1:, 0, 0, 23] - views[1:, 0, 0, 8])
    heights = 32 / 15 * (views[1:, 1, 23, 0] - views[1:, 1, 8, 0])
    torch.manual_seed(0)
    crops = [
        RandomResizedCrop.get_params(torch.empty(1, 500, 500), [0.08, 1], [3 / 4, 4 / 3]) for _ in range(1000)
    ]
    _, lefts, expected_heights, expected_widths = torch.tensor(crops).T / 500
    centers = views[1:, 0, 0, 15:17].mean(1)
    pairs = [
        (widths.abs(), expected_widths),
        (heights, expected_heights),
        (centers, lefts + expected_widths / 2),
    ]
    assert all(ks_2samp(*pair).pvalue > 0.01 for pair in pairs)
    assert 0.45 < (widths < 0).float().mean() < 0.55
