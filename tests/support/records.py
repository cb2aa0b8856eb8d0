"""Shared by the tests of what MLflow says of a run."""

from lightning.pytorch import Callback

from lightning_rl.runs import store
from lightning_rl.runs.keys import Keys
from tests.support.user_code import points


def stored_points(client, run_id):
    """As `points`, from MLflow's store."""
    names = client.get_run(run_id).data.metrics
    return sorted(
        (name, point.step, point.value)
        for name in names
        if not name.startswith(("perf/", "time/", "system/", "evaluate/"))
        for point in client.get_metric_history(run_id, name)
    )


def holds_the_curves_of(client, run_id, folder):
    wanted = points(folder)
    keys = Keys()
    keys.rename(dict.fromkeys(name for name, _, _ in wanted))
    assert wanted and stored_points(client, run_id) == sorted((keys.given[x], *rest) for x, *rest in wanted)
    return True


def active_runs(client, experiment=store.DEFAULT_EXPERIMENT):
    return {run.info.run_id for run in client.search_runs([store.experiment_id(client, experiment)])}


class Crash(Callback):
    """Fails the run once it is at this step, which leaves its checkpoint behind its curves."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, pl_module, *args):
        if pl_module.clock.step > self.step:
            raise RuntimeError("crash")
