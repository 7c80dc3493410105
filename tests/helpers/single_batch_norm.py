"""A network for checking batch norm methods against their equations."""

import torch
from torch import nn
from torch.nn import functional as F


class SingleBatchNormNetwork(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(
            nn.BatchNorm2d(3), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 3)
        )
        self[4].weight.data *= 5
        self[0].running_mean += 0.5
        self[0].running_var *= 0.1

    def forward_with_statistics(self, images, mean, variance):
        x = (images.movedim(1, -1) - mean) / (variance + 1e-5).sqrt() * self[0].weight + self[0].bias
        return self[4](F.adaptive_avg_pool2d(x.movedim(-1, 1).tanh(), 2).flatten(1))
