"""What can be added to an algorithm without changing it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rl.core.batches import Drawn, Rollout

if TYPE_CHECKING:
    from lightning_rl.core.algorithm import Algorithm


class Extension(nn.Module):
    """A child module of an algorithm, put in its `extensions` before or during `setup`.

    `observe`, `rewrite` and `penalty` are the hooks, and all are optional. They may learn, through
    `algorithm.minimize`, and log, through `log`. Ours that replace a batch's inputs or
    rewards run first, and the others in the order they were added.
    """

    #: What `configure_optimizers` returned. The algorithm saves them.
    optimizers: Sequence[Optimizer] = ()
    #: Lower ones run first.
    precedence = 0
    #: The arguments that a resumed run cannot change.
    fixed_options: ClassVar[frozenset[str]] = frozenset()
    #: Whether `rewrite_fresh` is wanted.
    rewrites_fresh = False
    #: Set by the algorithm. In a tuple, so that it is not taken for a child module.
    host_algorithm: tuple["Algorithm"]
    #: What it was made with, for the run's config.
    made_with: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        vars(made)["made_with"] = args, kwargs
        return made

    def __init__(self) -> None:
        super().__init__()
        #: What messages call it.
        self.name: str = getattr(type(self), "name", type(self).__name__)
        #: Numbers of a base class of ours, saved beside the `snapshot` that is its subclass's.
        self.carried_numbers: dict[str, float] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a target network, must not take the whole algorithm along."""
        return {name: part for name, part in super().__getstate__().items() if name != "host_algorithm"}

    def log(self, name: str, value: Any, **options: Any) -> None:
        """The algorithm's `log`."""
        self.host_algorithm[0].log(name, value, **options)

    def log_dict(self, dictionary: Mapping[str, Any], **options: Any) -> None:
        """The algorithm's `log_dict`."""
        self.host_algorithm[0].log_dict(dictionary, **options)

    @property
    def has_networks(self) -> bool:
        """A second `fit` calls `build` again, and should keep them."""
        return any(True for _ in self.children())

    @classmethod
    def refusal(cls, algorithm: "Algorithm") -> str | None:
        """Why it cannot serve this algorithm, whose networks are built; None if it can."""
        return None

    def build(self, algorithm: "Algorithm") -> None:
        """Create whatever depends on the algorithm's networks."""

    def configure_optimizers(self) -> Sequence[Optimizer]:
        """Called once the weights are on their device."""
        return ()

    def observe(self, algorithm: "Algorithm", rollout: Rollout) -> None:
        """See this rank's fresh data, raw: after an on-policy update, and before those from replay."""

    def rewrite(self, algorithm: "Algorithm", batch: Any) -> Any:
        """What `update` gets in place of `batch`, which must be left as it is."""
        return batch

    def rewrite_drawn(self, algorithm: "Algorithm", drawn: Drawn) -> Any:
        """`rewrite`, for an extension that looks up the steps around a replay's batch."""
        return self.rewrite(algorithm, drawn.batch)

    def rewrite_fresh(self, algorithm: "Algorithm", rollout: Rollout) -> Rollout:
        """What a replay stores in place of `rollout`."""
        return rollout

    def penalty(self, params: Sequence[Tensor]) -> Tensor | None:
        """A term to add to the loss of an optimiser that moves `params`. It may be compiled."""
        return None

    def snapshot(self) -> dict[str, Any]:
        """What a resumed run needs besides weights and optimisers, such as memories; one per rank."""
        return {}

    def restore(self, saved: dict[str, Any]) -> None:
        """Take back a `snapshot`, whose tensors are on the CPU."""
