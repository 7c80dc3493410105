import torch

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches, make_random_source
from tta_methods.ops.cma import CMA
from tta_methods.runtime.generator import Generator

SOURCE_IMAGES = torch.stack([image for image, _ in make_random_source()])


@torch.no_grad()
def test_foa_matches_its_equations(model):
    method = create("foa", model, population=4, source=make_random_source(), **FP32_CPU)
    search = CMA(96, 4, 1.0)
    generator = Generator(1)
    best_prompt = method.best_prompts.clone()
    source = equations.compute_class_tokens(model, SOURCE_IMAGES)
    mean = None
    for images in make_random_batches(6, 6, 5):
        prompts = torch.cat([search.ask(generator), best_prompt.view(1, 96)])
        fitness = []
        phis = []
        for prompt in prompts:
            g = equations.compute_class_tokens(model, images, prompt.view(3, 32))
            gap = (g.mean(0) - source.mean(0)).square().sum() + (g.std(0) - source.std(0)).square().sum()
            fitness.append(equations.entropy(model.head(g[:, 32:])).sum() + 0.4 * len(g) / 64 * gap)
            phis.append(g[:, 32:])
        best = torch.stack(fitness).argmin()
        batch_mean = torch.cat(phis).mean(0)
        shift = 0 if mean is None else source[:, 32:].mean(0) - mean
        assert_near(method(images), model.head(phis[best] + shift))
        best_prompt = prompts[best]
        mean = batch_mean if mean is None else 0.9 * mean + 0.1 * batch_mean
        search.tell(prompts, torch.stack(fitness))
