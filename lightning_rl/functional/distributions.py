"""Action distributions over flat actions: continuous numbers first, then the indices of discrete choices.

`torch.distributions` builds and checks an object per call, which costs more than a small network does.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

# Finite, so that 0 · log 0 is 0 and never NaN.
FORBIDDEN = -1e9
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def forbid(logits: Tensor, mask: Tensor | None) -> Tensor:
    """Take all chance from the options that a mask rules out."""
    return logits if mask is None else logits.masked_fill(~mask, FORBIDDEN)


def group_choices(logits: Tensor, choices: list[int]) -> Tensor:
    """[..., Σ choices] as [..., len(choices), max(choices)], with the padding forbidden."""
    widest = max(choices)
    if min(choices) == widest:
        return logits.unflatten(-1, (len(choices), widest))
    parts = logits.split(choices, -1)
    return torch.stack([F.pad(part, (0, widest - part.shape[-1]), value=FORBIDDEN) for part in parts], -2)


def sample_choices(logits: Tensor) -> Tensor:
    """Indices drawn from softmax(logits), by the Gumbel-max trick."""
    uniform = torch.rand(logits.shape, device=logits.device).clamp(min=1e-20)
    return (logits - uniform.log().neg().log()).argmax(-1)


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """a = tanh(μ + σε) and log π(a) (Haarnoja et al., arXiv 1801.01290, appendix C)."""
    raw = mean + log_std.exp() * noise
    # log(1 − tanh² u), in a form that holds for large |u|.
    log_slope = 2 * (math.log(2) - raw - F.softplus(-2 * raw))
    return raw.tanh(), (-0.5 * noise.square() - log_std - HALF_LOG_2PI - log_slope).sum(-1)


class MixedDistribution:
    """Independent Gaussians and categoricals. `params` is [means, log standard deviations, logits]."""

    def __init__(self, params: Tensor, continuous: int, choices: list[int]) -> None:
        self.params = params
        self.continuous = continuous
        self.discrete = bool(choices)
        if continuous:
            self.mean, self.log_std = params[..., :continuous], params[..., continuous : 2 * continuous]
        if choices:
            logits = params[..., 2 * continuous :] if continuous else params
            self.log_probs = group_choices(logits, choices).log_softmax(-1)

    def sample(self, deterministic: bool = False) -> Tensor:
        parts = []
        if self.continuous:
            noise = 0 if deterministic else self.log_std.exp() * torch.randn_like(self.mean)
            parts.append(self.mean + noise)
        if self.discrete:
            index = self.log_probs.argmax(-1) if deterministic else sample_choices(self.log_probs)
            parts.append(index.float())
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def log_prob(self, action: Tensor) -> Tensor:
        terms = []
        if self.continuous:
            z = (action[..., : self.continuous] - self.mean) * (-self.log_std).exp()
            terms.append(-0.5 * z.square() - self.log_std - HALF_LOG_2PI)
        if self.discrete:
            index = action[..., self.continuous :].long().unsqueeze(-1)
            terms.append(self.log_probs.gather(-1, index).squeeze(-1))
        return _total(terms)

    def entropy(self) -> Tensor:
        terms = []
        if self.continuous:
            terms.append(self.log_std + (0.5 + HALF_LOG_2PI))
        if self.discrete:
            terms.append(-(self.log_probs.exp() * self.log_probs).sum(-1))
        return _total(terms)

    def kl(self, other: "MixedDistribution") -> Tensor:
        """KL(self ‖ other), exactly."""
        terms = []
        if self.continuous:
            spread = (2 * self.log_std).exp() + (self.mean - other.mean).square()
            terms.append(other.log_std - self.log_std + 0.5 * spread * (-2 * other.log_std).exp() - 0.5)
        if self.discrete:
            terms.append((self.log_probs.exp() * (self.log_probs - other.log_probs)).sum(-1))
        return _total(terms)


def _total(terms: list[Tensor]) -> Tensor:
    return (terms[0] if len(terms) == 1 else torch.cat(terms, -1)).sum(-1)


def joint_log_probs(logits: Tensor, choices: list[int]) -> Tensor:
    """Of every combination of independent choices, as [..., Π choices]. The last choice varies fastest."""
    joint, *others = (part.log_softmax(-1) for part in logits.split(choices, -1))
    for part in others:
        joint = (joint.unsqueeze(-1) + part.unsqueeze(-2)).flatten(-2)
    return joint


def joint_index(picked: Tensor, choices: list[int]) -> Tensor:
    """The place of each row's combination in that order, as [..., 1]."""
    index, *others = picked.long().split(1, -1)
    for count, part in zip(choices[1:], others, strict=True):
        index = index * count + part
    return index
