"""What makes an environment's scores mislead, and cannot be mended from outside."""

from lightning_rl.envs.scores import AnyEnv, wrappers_of

PER_LIFE = (
    "Episodes end when a life is lost, so the logged returns are those of lives, and not of whole games."
)


def unsaved_statistics(name: str) -> str:
    return (
        f"{name} keeps statistics that are neither saved nor shared with evaluation, so scores may mislead. "
        "Use --model.normalize_observations and --model.normalize_rewards instead."
    )


def remarks_on(env: AnyEnv) -> list[str]:
    """About a single or vector environment and its wrappers, but not about a vector's copies."""
    remarks: list[str] = []
    for wrapper in wrappers_of(env):
        names = {base.__name__ for base in type(wrapper).__mro__}
        remarks += map(unsaved_statistics, sorted(names & {"NormalizeObservation", "NormalizeReward"}))
        if "EpisodicLifeEnv" in names or vars(wrapper).get("terminal_on_life_loss"):
            remarks.append(PER_LIFE)
    if type(env.unwrapped).__name__ == "AtariVectorEnv":
        given = env.unwrapped.spec.kwargs if env.unwrapped.spec else {}
        if given.get("reward_clipping", True):
            remarks.append(
                "Unless it is given reward_clipping=False, Atari's vector environment clips rewards, and so "
                "the logged returns. With --data.vectorization native, they are the game's scores."
            )
        if given.get("episodic_life"):
            remarks.append(PER_LIFE)
    return remarks
