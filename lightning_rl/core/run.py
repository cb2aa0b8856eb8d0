"""Where the parts of one `fit` meet: the protocols that they offer, and the events that they subscribe to."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, ParamSpec, Protocol, cast

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_rl.backend.stopping import StopSignals
from lightning_rl.core.batches import Episode, Rollout, Round
from lightning_rl.core.clock import Cadence, Clock
from lightning_rl.core.memory import Estimate
from lightning_rl.envs.batch import EnvBatch
from lightning_rl.envs.source import EnvSource
from lightning_rl.envs.tasks import Task
from lightning_rl.errors import ConfigError
from lightning_rl.spaces import Spaces

if TYPE_CHECKING:
    from lightning_rl.core.algorithm import Algorithm
    from lightning_rl.core.policy import Policy

P = ParamSpec("P")
Score = Literal["return", "success_rate"]


class Event(Generic[P]):
    def __init__(self) -> None:
        self._listeners: list[Callable[P, None]] = []

    def subscribe(self, listener: Callable[P, None]) -> None:
        self._listeners.append(listener)

    def emit(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for listener in self._listeners:
            listener(*args, **kwargs)


class Sharing(NamedTuple):
    """The training copies, for evaluating where a second instance of the environment may be impossible."""

    lend: Callable[[], AbstractContextManager[EnvBatch]]
    #: Whether the user has said that it is.
    required: bool
    #: Whether training's episodes go on afterwards.
    restores: bool


class DataSource(Protocol):
    """What every datamodule offers. `data.online.collecting` gives the replay and the choice of tasks."""

    spaces: Spaces
    #: The class of ours that it is, or derives from.
    kind: type
    seed: int
    #: Whether the seed was given, and not drawn.
    seeded: bool
    num_envs: int
    #: Steps of each copy in a round; 0 if that varies, or nothing is collected.
    rollout_steps: int
    #: The fewest steps of a round, over all ranks.
    round_steps: int
    #: The options that a resumed run may change.
    adjustable_options: frozenset[str]
    #: Seconds to wait for another process.
    timeout: float

    @property
    def source(self) -> EnvSource | None:
        """Where the policy is evaluated, if anywhere."""

    def sharing(self) -> Sharing | None: ...

    def own_seed(self, *keys: int) -> int:
        """A stream of the run's seed that no other rank has."""

    def read_like(self, trained_on: Spaces) -> bool:
        """After `setup`: suit weights that are about to be loaded. Returns whether `spaces` changed."""

    def metrics(self) -> dict[str, float]:
        """About the replay or the data set."""

    def validate(self) -> dict[str, float]:
        """The algorithm's losses on data that it does not learn from, if there is any."""

    def describe(self) -> dict[str, Any]:
        """Its part of a run's config."""

    def dataset(self) -> dict[str, Any] | None:
        """The name, digest and size of the data set, if there is one."""

    def stamp(self, checkpoint: dict[str, Any]) -> None:
        """Add what even a weights-only checkpoint says of the data."""

    def left_out(self) -> AbstractContextManager[None]:
        """For weights-only saves. Lightning asks for the state even then, and that waits for runners."""


class EvaluationResult(NamedTuple):
    step: int
    #: What `best.ckpt` goes by: `Evaluating.ranked_by`; or with no environment, minus the held-out loss.
    score: float
    #: The mean return on each task.
    scores: list[float]
    #: The algorithm's state at that step, if it may have moved on since.
    state: dict[str, Tensor] | None = None
    #: With `keep_rollouts`: this rank's steps, in rollouts that begin and end with episodes.
    rollouts: Sequence[Rollout] = ()
    episodes: Sequence[Episode] = ()
    #: All that it logged.
    metrics: Mapping[str, float] = {}


class Evaluating(Protocol):
    cadence: Cadence
    deterministic: bool
    max_steps: int
    #: The place of the one task that the score goes by.
    target: int | None
    keep_rollouts: bool
    #: What ranks evaluations.
    ranked_by: Score

    @property
    def cuts_episodes(self) -> bool:
        """Whether each evaluation ends training's episodes, whose returns then say little."""

    def poll(self, run: "Run") -> None:
        """Take in an evaluation that has ended, and begin one if it is time. Any callback may ask."""

    def evaluate(self, run: "Run") -> EvaluationResult:
        """Of the present policy; played at most once per step."""


class Criterion(Protocol):
    """Says when a task is solved."""

    @property
    def metric(self) -> Score | None: ...

    @property
    def has_goal(self) -> bool: ...

    def follow(self, task: int) -> None:
        """Judge this task of a sequence, and leave it to the caller of `passes` to act on that."""

    def passes(self, run: "Run", batch: Round) -> bool:
        """Take in a round, and say whether the present policy solves the task."""


class LatentSpace(Protocol):
    """A learned encoding that the policy sees in place of some leaves."""

    def encoded(self, spaces: Spaces) -> list[str]:
        """Those leaves' names."""

    def key(self, name: str) -> str:
        """Where a sampled batch has a leaf's latents."""

    def embed(self, name: str, stored: Tensor) -> Tensor:
        """The latents of a leaf as the replay stores it."""

    def imagine(self, count: int) -> Tensor:
        """Latents from the prior."""


class Roster(Protocol):
    """The policies of several agents."""

    def player(self, training: bool) -> "Policy":
        """All of them as one, for training or for evaluation."""

    def own_steps(self, joint: Rollout) -> Rollout:
        """What the algorithm's policy did in an evaluation's games."""

    def learn(self, batch: Round, progress: float) -> None:
        """Have each learning policy make its updates."""

    def after_round(self) -> None: ...

    def describe(self) -> dict[str, Any]:
        """Their part of every checkpoint."""


@dataclass(eq=False)
class Run:
    """Callbacks offer and subscribe in `setup`. From `ready` on, they may rely on what the others offered."""

    algorithm: "Algorithm"
    data: DataSource
    clock: Clock
    #: The run's folder.
    path: str
    #: False under `Trainer.validate` and `test`.
    fitting: bool = True
    #: Under `fast_dev_run`: the rounds to learn from.
    trial_rounds: int = 0
    #: Every callback is set up, and the networks are about to be built.
    ready: Event[[]] = field(default_factory=Event)
    #: A callback or scheduler is about to read a metric of training.
    monitoring: Event[[]] = field(default_factory=Event)
    evaluated: Event[[EvaluationResult]] = field(default_factory=Event)
    signals: StopSignals = field(default_factory=StopSignals)
    memory: Estimate = field(default_factory=Estimate)
    evaluation: Evaluating | None = None
    criterion: Criterion | None = None
    latent_space: LatentSpace | None = None
    roster: Roster | None = None
    #: The option of the one callback that chooses among the tasks.
    tasks_claimed_by: str = ""
    #: The sections that change what is learned, and that a resumed run therefore cannot turn off.
    add_ons: set[str] = field(default_factory=set)
    #: The MLflow store that the user named.
    tracking_uri: str | None = None
    #: The callbacks' options, as in a config.
    options: dict[str, Any] = field(default_factory=dict)
    #: The steps of one of Lightning's epochs, and whether the last round ended one.
    epoch_steps: int = 0
    epoch_over: bool = False
    #: Whether the last round ended at a log point.
    logged: bool = True
    #: The step and score of `best.ckpt`.
    best: dict[str, Any] | None = None
    #: Replay updates that each environment step earns.
    updates_per_step: float = 0.0
    #: Whether something goes by a success rate.
    needs_success: bool = False
    #: Whether the algorithm is set up for it.
    built: bool = False
    #: The evaluation that Lightning's validation hooks are being told of.
    validating: EvaluationResult | None = None

    def player(self, training: bool) -> "Policy":
        """What a collector plays."""
        return self.algorithm.policy if self.roster is None else self.roster.player(training)

    @property
    def knows_success(self) -> bool:
        """Whether an episode that says nothing of success counts as a failure."""
        return self.needs_success or any(f"{x}/success_rate" in self.clock.latest for x in ("train", "eval"))

    @property
    def keeps_files(self) -> bool:
        return self.fitting and not self.trial_rounds

    @property
    def tasks(self) -> Sequence[Task]:
        """Those that are evaluated."""
        return self.data.source.tasks if self.data.source else ()


def run_of(trainer: Trainer) -> Run:
    """The datamodule makes it in `setup`, which Lightning calls before any other part's."""
    if not isinstance(run := getattr(cast(Any, trainer).datamodule, "current_run", None), Run):
        raise ConfigError("Pass an EnvDataModule or an OfflineDataModule to Trainer.fit.")
    return run
