"""Which MLflow run a folder delivers to, as noted in `.mlflow/delivered.json`.

A folder leaves its run for another in two ways. It *branches* when a copy of it has gone on in that run. It
*replaces* the run when that holds what a resume has discarded, since MLflow can delete no point or parameter.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_rl.runs import store
from lightning_rl.runs.folder import RunFolder, is_elsewhere, read_record, write_json
from lightning_rl.runs.request import CHANGE, branch, is_copy, load_request, settle

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Run

UID_TAG, USER_TAG = "lightning_rl.uid", "mlflow.user"
COPY_TAG, REPLACES_TAG, REPLACED_TAG = (f"lightning_rl.{x}" for x in ("copy_of", "replaces", "replaced_by"))
#: The attempt, and the place in its journal, that the run was last fed from.
CLAIM_TAG = "lightning_rl.delivered"
#: The artifacts that versions in the registry point to.
REGISTERED = "models"


def _active_run(client: "MlflowClient", run_id: str | None) -> "Run | None":
    from mlflow.exceptions import MlflowException

    try:
        run = client.get_run(run_id) if run_id else None
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "PERMISSION_DENIED"):  # Another store's.
            raise
        return None
    return run if run and run.info.lifecycle_stage == "active" else None


def _is_taken(run: "Run", request: Mapping[str, Any], state: Mapping[str, Any]) -> bool:
    """Whether another folder has fed the run since this one did. It may be on another machine."""
    tags = run.data.tags
    # A rebuilt request no longer says where its folder came from, but the run does.
    home = tags.get("run_dir", "")
    moved = request.get("rebuilt") and is_elsewhere(home, Path(request["home"]))
    if moved and read_record(RunFolder(home).delivered).get("run_id") == run.info.run_id:
        return True
    if CLAIM_TAG not in tags:
        return False
    if state.get("run_id") == run.info.run_id and "claims" in state:
        return tags[CLAIM_TAG] not in state["claims"]
    return tags.get("run_dir") != request["tags"].get("run_dir")


def own_run_id(client: "MlflowClient", folder: RunFolder) -> str | None:
    """The folder's run in this store, if it has one that is its own. Nothing is changed."""
    request, run = load_request(folder), _active_run(client, read_record(folder.delivered).get("run_id"))
    if run is None or is_copy(folder, request) or _is_taken(run, request, read_record(folder.delivered)):
        return None
    return run.info.run_id


class Link:
    """Finds or creates the folder's run. The next `Link` completes what a kill has cut short."""

    run: "Run"

    def __init__(self, client: "MlflowClient", folder: RunFolder) -> None:
        self.client, self.folder = client, folder
        self.request = settle(folder)
        self.state: dict[str, Any] = read_record(folder.delivered)
        #: Names the process that trained last.
        self.attempt: str = self.request.get("attempt", "")
        self._attach()
        if self._has_discarded_params():
            self.replace()

    def save(self, **entries: object) -> None:
        self.state |= entries
        write_json(self.folder.delivered, self.state)

    def claim(self, offset: int) -> dict[str, str]:
        """The tag to send with the journal up to `offset`. Until it arrives, the present one is ours."""
        claim = f"{self.attempt}:{offset}"
        self.save(claims=[self.run.data.tags.get(CLAIM_TAG), claim])
        return {CLAIM_TAG: claim}

    def branch_if_taken(self) -> bool:
        self.run = self.client.get_run(self.run_id)
        if taken := _is_taken(self.run, self.request, self.state):
            self._branch()
        return taken

    def replace(self) -> None:
        self.state = self._lasting()
        self.save(replaces=self.run_id)
        self._attach()

    def own_curves(self) -> dict[str, list["Metric"]]:
        """The run's points that came from the journal."""
        keys = self.run.data.metrics.keys() & set(self.state["keys"].values())
        after = self.request.get("journal_after", -1)
        return {
            key: [x for x in self.client.get_metric_history(self.run_id, key) if x.step > after]
            for key in keys
        }

    def _lasting(self) -> dict[str, Any]:
        """The part of the state that holds for another run too."""
        return {name: self.state[name] for name in ("replaces", "keys", "descriptions") if name in self.state}

    def _branch(self) -> None:
        self.request, self.state = branch(self.folder, self.request), {}
        write_json(self.folder.tracking, self.request)
        self._attach()

    def _attach(self) -> None:
        self.run = _active_run(self.client, self.state.get("run_id")) or self._find_or_create()
        self.run_id: str = self.run.info.run_id
        if _is_taken(self.run, self.request, self.state):
            self._branch()
            return
        if self.state.get("run_id") != self.run_id:
            self.state = self._lasting()
        self.state = {"offset": 0, "files": {}, "keys": {}, **self.state}
        self.save(run_id=self.run_id, experiment_id=self.run.info.experiment_id)
        if self.run.data.tags.get(UID_TAG) != self.request["uid"]:  # The request was rebuilt.
            self.client.set_tag(self.run_id, UID_TAG, self.request["uid"])
        if old := _active_run(self.client, self.state.get("replaces")):
            self._inherit(old)
            self._retire(old)
        if self.state.pop("replaces", None):
            self.save()

    def _find_or_create(self) -> "Run":
        request, experiment = self.request, store.experiment_id(self.client, self.request["experiment"])
        # By tag, since a kill can come between creating the run and noting its id.
        if found := self._search(experiment, request["uid"]):
            return found
        # The run's own `user_id` can only be set now.
        tags = {UID_TAG: request["uid"], USER_TAG: request["tags"].get(USER_TAG, "unknown")}
        if parent := request.get("parent"):
            found = self._search(experiment, parent["uid"])
            tags[COPY_TAG] = found.info.run_id if found else parent["run_id"] or parent["home"]
        return self.client.create_run(
            experiment, int(request["start_time"] * 1000), tags, request["run_name"]
        )

    def _search(self, experiment: str, uid: str) -> "Run | None":
        found = self.client.search_runs([experiment], f"tags.`{UID_TAG}` = '{uid}'")
        return next((run for run in found if run.info.run_id != self.state.get("replaces")), None)

    def _has_discarded_params(self) -> bool:
        if self.request.get("rebuilt"):  # It does not know the run's earlier options.
            return False
        wanted = store.texts(self.request["params"])
        return any(
            wanted.get(key, None if CHANGE.fullmatch(key) else text) != text
            for key, text in self.run.data.params.items()
            if not key.startswith("mlflow.")
        )

    def _inherit(self, old: "Run") -> None:
        """Take over what the folder cannot deliver again: a user's tags, and the results of `evaluate`."""
        old_id, ours = old.info.run_id, set(self.state["keys"].values())
        tags = {
            k: x for k, x in old.data.tags.items() if k not in (CLAIM_TAG, REPLACED_TAG, "mlflow.runName")
        }
        store.annotate(self.client, self.run_id, {}, tags | {REPLACES_TAG: old_id})
        until = self.request.get("journal_after", -1)
        for key in old.data.metrics.keys() - (ours if until < 0 else set()):
            curve = self.client.get_metric_history(old_id, key)
            kept = [point for point in curve if key not in ours or point.step <= until]
            self.client.log_batch(self.run_id, kept, synchronous=True)

    def _retire(self, old: "Run") -> None:
        from mlflow.exceptions import MlflowException

        old_id = old.info.run_id
        self.client.set_tag(old_id, REPLACED_TAG, self.run_id)
        self.client.update_run(old_id, "KILLED", f"{self.request['run_name']} (replaced)")
        if UID_TAG in old.data.tags:  # Now neither a delivery nor `compare` finds it.
            self.client.delete_tag(old_id, UID_TAG)
        with contextlib.suppress(MlflowException):  # Not every user may delete.
            if not self.client.list_artifacts(old_id, REGISTERED):
                self.client.delete_run(old_id)
