"""Encoders: from preprocessed inputs to one feature vector.

An encoder's constructor takes the inputs' shapes by name, and `forward` takes the inputs by the same names.
"""

import torch
from torch import Tensor, nn

from lightning_rl.envs.tasks import TASK_KEY

NATURE_MIN_SIDE, BOARD_MAX_SIDE = 64, 32
#: Rows of a large batch at a time, which bounds the memory of encoding it.
ENCODED_AT_ONCE = 256


class _ChannelNorm(nn.LayerNorm):
    """Over the channels of each pixel."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, -1)).movedim(-1, 1)


class ImageEncoder(nn.Sequential):
    """The DQN paper's convolutions for large images; 3 × 3 ones for small images, which those would erase."""

    def __init__(
        self,
        shape: tuple[int, ...],
        features: int | None = None,
        layer_norm: bool = False,
        board: bool = False,
    ) -> None:
        channels, side = shape[0], min(shape[1:])
        convolutions = []
        if board:
            if not 3 <= side <= max(shape[1:]) <= BOARD_MAX_SIDE:
                raise ValueError(f"board needs sides from 3 to {BOARD_MAX_SIDE}, not {shape[1]} × {shape[2]}")
            convolutions, features = [nn.Conv2d(channels, 16, 3)], features or 128
        elif side >= NATURE_MIN_SIDE:
            convolutions = [nn.Conv2d(channels, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)]
            side = ((side - 4) // 4 - 2) // 2 - 2
            while side > 16:
                convolutions.append(nn.Conv2d(64, 64, 3, 2, 1))
                side = (side + 1) // 2
            features = features or 512
        else:
            convolutions = [nn.Conv2d(channels, 16, 3, 1 if side <= 16 else 2, 1)]
            side = side if side <= 16 else (side + 1) // 2
            while side > 6:
                convolutions.append(nn.Conv2d(convolutions[-1].out_channels, 32, 3, 2, 1))
                side = (side + 1) // 2
            features = features or 128
        super().__init__()
        for convolution in convolutions:
            self.extend([convolution, *[_ChannelNorm(convolution.out_channels)] * layer_norm, nn.ReLU()])
        self.append(nn.Flatten())
        linear = nn.Linear(self(torch.zeros(1, *shape)).shape[1], features)
        self.extend([linear, *[nn.LayerNorm(features)] * layer_norm, nn.ReLU()])
        for layer in self:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight, 2**0.5)
                nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def forward(self, images: Tensor) -> Tensor:
        # With channels last in memory, an update takes half the time on a CPU.
        return super().forward(images.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2))


class DefaultEncoder(nn.Module):
    """The built-in encoder passes each image through a convolutional network, and appends the vectors.

    Args:
        shapes: The shape of each preprocessed input, by name.
        image_features: The number of features for each image. Default: 512 if both sides are at least 64
            pixels, else 128.
        task_slots: Give each task a copy of the features that is zero in the other tasks, and so first-layer
            weights of its own. It needs --data.task_id.
        layer_norm: Put a LayerNorm after each layer of the convolutional networks. The `layer_norm` of DQN
            and PQN turns this on too.
        board: Use a single convolution, as in the MinAtar paper (arXiv 1903.03176). The image's sides must be
            from 3 to 32.
    """

    def __init__(
        self,
        shapes: dict[str, tuple[int, ...]],
        image_features: int | None = None,
        task_slots: bool = False,
        layer_norm: bool = False,
        board: bool = False,
    ) -> None:
        super().__init__()
        if task_slots and TASK_KEY not in shapes:
            raise ValueError("task_slots needs --data.task_id true")
        self.task_slots = task_slots
        self.vectors = [name for name, shape in shapes.items() if len(shape) == 1]
        if task_slots:
            self.vectors.remove(TASK_KEY)
        self.images = [name for name, shape in shapes.items() if len(shape) == 3]
        self.networks = nn.ModuleList(
            ImageEncoder(shapes[name], image_features, layer_norm, board) for name in self.images
        )

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        parts = [inputs[name] for name in self.vectors]
        if self.images:
            parts += [net(inputs[name]).float() for name, net in zip(self.images, self.networks, strict=True)]
        features = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        if not self.task_slots:
            return features
        task = inputs[TASK_KEY]
        return torch.cat([(task.unsqueeze(-1) * features.unsqueeze(1)).flatten(1), task], -1)


class NoEncoder(nn.Module):
    """The encoder of a policy that needs none."""

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return next(iter(inputs.values())).flatten(1)[:, :0]
