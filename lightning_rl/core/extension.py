"""What can be added to an algorithm without changing it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rl.core.batches import Drawn, Rollout

if TYPE_CHECKING:
    from lightning_rl.core.algorithm import Algorithm


class Extension(nn.Module):
    """A module that adds to an algorithm's training without changing the algorithm.

    Put it in the algorithm's `extensions` before or during `setup`. Its hooks are `observe`, `rewrite` and
    `penalty`, and all are optional. They may learn through `algorithm.minimize`, and log through `log`. The
    built-in extensions that replace a batch's inputs or rewards run first, and the others in the order in
    which they were added.

    Attributes:
        fixed_options: A class attribute with the names of the arguments that cannot change when a run
            resumes.
        optimizers: What `configure_optimizers` returned. The algorithm saves their state.
        name: Its name in messages, which is that of its class unless you set it.
    """

    optimizers: Sequence[Optimizer] = ()
    #: Lower ones run first.
    precedence = 0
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
        self.name: str = getattr(type(self), "name", type(self).__name__)
        #: Numbers of a base class of ours, saved beside the `snapshot` that is its subclass's.
        self.carried_numbers: dict[str, float] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a target network, must not take the whole algorithm along."""
        return {name: part for name, part in super().__getstate__().items() if name != "host_algorithm"}

    def log(self, name: str, value: Any, **options: Any) -> None:
        """Log a value through the algorithm's `log`.

        Args:
            name: The metric's name.
            value: A number or a scalar tensor.
            options: Further arguments of Lightning's `log`.
        """
        self.host_algorithm[0].log(name, value, **options)

    def log_dict(self, dictionary: Mapping[str, Any], **options: Any) -> None:
        """Log several values through the algorithm's `log_dict`.

        Args:
            dictionary: Numbers or scalar tensors, by name.
            options: Further arguments of Lightning's `log_dict`.
        """
        self.host_algorithm[0].log_dict(dictionary, **options)

    @property
    def has_networks(self) -> bool:
        """A second `fit` calls `build` again, and should keep them."""
        return any(True for _ in self.children())

    @classmethod
    def refusal(cls, algorithm: "Algorithm") -> str | None:
        """Return why the extension cannot work with this algorithm, or None if it can.

        Args:
            algorithm: The algorithm, whose networks are built already.
        """
        return None

    def build(self, algorithm: "Algorithm") -> None:
        """Create whatever depends on the algorithm's networks.

        Args:
            algorithm: The algorithm, whose networks are built already.
        """

    def configure_optimizers(self) -> Sequence[Optimizer]:
        """Return the extension's own optimisers. It is called once the weights are on their device."""
        return ()

    def observe(self, algorithm: "Algorithm", rollout: Rollout) -> None:
        """Look at fresh experience, after an on-policy update or before the updates from a replay buffer.

        Args:
            algorithm: The algorithm that is being trained.
            rollout: This rank's `Rollout`, as it was collected.
        """

    def rewrite(self, algorithm: "Algorithm", batch: Any) -> Any:
        """Return the batch that the algorithm's `update` should get instead of this one.

        Args:
            algorithm: The algorithm that is being trained.
            batch: A `Rollout` or `Transitions`. It must not be changed in place.
        """
        return batch

    def rewrite_drawn(self, algorithm: "Algorithm", drawn: Drawn) -> Any:
        """`rewrite`, for an extension that looks up the steps around a replay's batch."""
        return self.rewrite(algorithm, drawn.batch)

    def rewrite_fresh(self, algorithm: "Algorithm", rollout: Rollout) -> Rollout:
        """What a replay stores in place of `rollout`."""
        return rollout

    def penalty(self, params: Sequence[Tensor]) -> Tensor | None:
        """Return a term to add to a loss in `minimize`, or None. It may be compiled.

        Args:
            params: The parameters that the loss's optimiser trains.
        """
        return None

    def snapshot(self) -> dict[str, Any]:
        """Return what a resumed run needs besides weights and optimisers. Each rank saves its own."""
        return {}

    def restore(self, saved: dict[str, Any]) -> None:
        """Restore the state that `snapshot` returned, when a run resumes.

        Args:
            saved: This rank's snapshot. Its tensors are on the CPU.
        """
