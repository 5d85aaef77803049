"""ResNet and MobileNetV2: images to the logits of 1,000 classes."""

from collections.abc import Sequence

from torch import Tensor, nn


class Residual(nn.Module):
    def __init__(self, branch: nn.Sequential, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch = branch
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


def resnet(depths: Sequence[int], width: int) -> nn.Sequential:
    """Bottleneck blocks, with the stride on the 3x3 convolution (version 1.5)."""
    layers = [*_convolution(3, width, 7, stride=2), nn.ReLU(), nn.MaxPool2d(3, 2, padding=1)]
    channels = width
    for stage, depth in enumerate(depths):
        narrow = width << stage
        wide = 4 * narrow
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            branch = nn.Sequential(
                *(*_convolution(channels, narrow, 1), nn.ReLU()),
                *(*_convolution(narrow, narrow, 3, stride), nn.ReLU()),
                *_convolution(narrow, wide, 1),
            )
            shortcut = _convolution(channels, wide, 1, stride) if block == 0 else []
            layers += [Residual(branch, nn.Sequential(*shortcut)), nn.ReLU()]
            channels = wide
    return nn.Sequential(*layers, *_classifier(channels))


def mobilenet_v2() -> nn.Sequential:
    layers = [*_convolution(3, 32, 3, stride=2), nn.ReLU6()]
    channels = 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for stage, (outputs, depth, stride) in enumerate(stages):
        for block in range(depth):
            wide = channels * (6 if stage > 0 else 1)
            branch = nn.Sequential(
                *((*_convolution(channels, wide, 1), nn.ReLU6()) if stage > 0 else ()),
                *_convolution(wide, wide, 3, stride if block == 0 else 1, groups=wide),
                nn.ReLU6(),
                *_convolution(wide, outputs, 1),
            )
            layers.append(branch if block == 0 else Residual(branch, nn.Sequential()))
            channels = outputs
    return nn.Sequential(*layers, *_convolution(channels, 1280, 1), nn.ReLU6(), *_classifier(1280))


def _convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    ]


def _classifier(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]
