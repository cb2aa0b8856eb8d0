"""Copies a run folder into MLflow.

Training only appends to its folder. This module runs beside it as a process of its own, so neither MLflow's
import, its hold on the interpreter lock nor a dead server can slow training, and what was not delivered is
still there to deliver later. Every call can be repeated: MLflow ignores a point that it already has.
"""

import contextlib
import hashlib
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from lightning_rl.errors import LightningRLError
from lightning_rl.runs import overview, store
from lightning_rl.runs.folder import RunFolder, read_record, write_json
from lightning_rl.runs.held import HeldPoints
from lightning_rl.runs.journal import read_curve, read_entries
from lightning_rl.runs.keys import Keys
from lightning_rl.runs.link import COPY_TAG, Link
from lightning_rl.runs.pyfunc import log_policy
from lightning_rl.runs.recovery import summary_of
from lightning_rl.runs.sharing import for_long_reading

ENTRIES_PER_WRITE = 200
CURVES = "the curves"
NOTE_TAG, STATUS_TAG = "mlflow.note.content", "status"
#: What we last wrote in those two, by which a user's own text is told from ours.
OWN_NOTE_TAG, OWN_STATUS_TAG = "lightning_rl.description", "lightning_rl.status"
MLFLOW_STATUS = {"solved": "FINISHED", "finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}


class Superseded(Exception):
    """The run has been resumed, and its new uploader takes over."""


class Incomplete(LightningRLError):
    """The MLflow run is closed, but the store refused some of its parts."""


class Delivery:
    """Brings the folder's MLflow run up to date."""

    def __init__(self, folder: RunFolder, uri: str) -> None:
        self.folder, self.uri = folder, uri
        self.client = store.open_client(uri)
        self.link = Link(self.client, folder)
        self._prepare()

    @property
    def run_id(self) -> str:
        return self.link.run_id

    def _prepare(self) -> None:
        """Tell a run that was just found or made what it is."""
        link = self.link
        #: Why the store did not take each part; and the files that were tried in vain, with their stamps.
        self._refused: dict[str, str] = {}
        self._tried: dict[str, list[int]] = {}
        self._recall()
        tags = link.request["tags"] | link.claim(link.state["offset"])
        store.annotate(self.client, self.run_id, link.request["params"], tags)
        self.client.update_run(self.run_id, status="RUNNING", name=link.request["run_name"])
        self._describe({}, "running")
        if dataset := link.request.get("dataset"):
            with self._refusable("the data set"):
                store.log_dataset(self.client, self.run_id, dataset)

    def _recall(self) -> None:
        """What the run holds already, unless that has been checked since the last resume cut the journal."""
        link = self.link
        self._keys, self._held = Keys(link.state["keys"]), HeldPoints({})
        if link.state.get("checked") != link.attempt:
            for entry, _ in read_entries(self.folder.metrics):
                self._keys.rename(entry["metrics"])
            self._held, link.state["offset"] = HeldPoints(link.own_curves()), 0

    @contextlib.contextmanager
    def _refusable(self, part: str) -> Iterator[None]:
        """One part's trouble must not hold up the others, or keep the run from closing."""
        try:
            yield
        except Exception as error:
            # Any error counts, since a proxy may refuse a large body by hanging up. A dead store fails here.
            if store.open_client(self.uri).get_run(self.run_id).info.lifecycle_stage != "active":
                raise
            self._refused[part] = store.describe_error(error, self.uri)
        else:
            self._refused.pop(part, None)

    def _describe(self, summary: dict[str, Any], status: str) -> None:
        """The description and the `status` tag, unless its user has written them."""
        present, tags = self.client.get_run(self.run_id).data.tags, {OWN_STATUS_TAG: status}
        ours = [present[OWN_STATUS_TAG]] if OWN_STATUS_TAG in present else MLFLOW_STATUS
        if STATUS_TAG not in self.link.request["tags"] and present.get(STATUS_TAG) in (None, *ours):
            tags[STATUS_TAG] = status
        note, earlier = present.get(NOTE_TAG), self.link.state.get("descriptions", ())  # Format 1 lists them.
        if not note or _digest(note) == present.get(OWN_NOTE_TAG) or note in earlier:
            if name := overview.headline(summary):
                curve = overview.draw_curve(name, read_curve(self.folder.metrics, name))
                with self._refusable(overview.CURVE):
                    self.client.log_text(self.run_id, curve, overview.CURVE)
            text = overview.describe(self.link.request, summary, self.run_id, present.get(COPY_TAG))
            tags |= {NOTE_TAG: text, OWN_NOTE_TAG: _digest(text[: store.MAX_TEXT_LENGTH])}
        store.annotate(self.client, self.run_id, {}, tags)

    def _log_policy(self, summary: dict[str, Any]) -> None:
        from mlflow.exceptions import MlflowException

        best = summary.get("best") if self.folder.best.exists() else None
        path, about = (
            (self.folder.best, best) if best else (self.folder.policy, {"step": summary.get("step")})
        )
        outputs = self.link.run.outputs.model_outputs if self.link.run.outputs else []
        if (
            summary.get("status") in ("solved", "finished")
            and path.exists()
            and all(model.step != about["step"] for model in outputs)
            and not any(part.endswith(path.name) for part in self._refused)
        ):
            # A server before MLflow 3 has no logged models. It has the file already.
            with self._refusable("the logged model"), contextlib.suppress(MlflowException):
                log_policy(self.client, self.link.run, path, about)

    def log_system(self, metrics: dict[str, float]) -> None:
        """Against the seconds since the run began."""
        step = int(time.time() - self.link.request["start_time"])
        with self._refusable("the system metrics"):
            self.client.log_batch(self.run_id, store.points(metrics, step), synchronous=True)

    def push(self, last: bool = False) -> None:
        """Send the points and artifacts that are new. After the `last`, no more points will come."""
        while not self._send_points(last):
            self._prepare()
        self._upload(self.folder.config, self.folder.path)
        for path in sorted(self.folder.artifacts.rglob("[!.]*")):
            self._upload(path, self.folder.artifacts)

    def _send_points(self, last: bool) -> bool:
        """False if the folder has had to take another MLflow run, and so all must be sent again."""
        from mlflow.entities import RunTag

        link, held = self.link, self._held
        while chunk := self._unsent_entries():
            check_attempt(self.folder, link.attempt)  # After reading, so the lines were this attempt's.
            if link.branch_if_taken():
                return False
            logged = (store.points(e["metrics"], e["step"], e["time"], self._keys) for e, _ in chunk)
            points = held.lacking(itertools.chain.from_iterable(logged))
            if held.contradicted:
                link.replace()
                return False
            end = chunk[-1][1]
            tags = [RunTag(*tag) for tag in link.claim(end).items()]
            with self._refusable(CURVES):
                self.client.log_batch(self.run_id, metrics=points, tags=tags, synchronous=True)
            if CURVES in self._refused:
                self._recall()
                return True
            link.save(offset=end, checked=None if held.unconfirmed else link.attempt)
            if len(chunk) < ENTRIES_PER_WRITE:  # A live run may write faster than the server answers.
                break
        if last and held.unconfirmed:
            link.replace()
            return False
        return True

    def _unsent_entries(self) -> list[tuple[dict[str, Any], int]]:
        """The next few. The journal is closed again, since a resume may have to replace it."""
        with contextlib.closing(read_entries(self.folder.metrics, self.link.state["offset"])) as entries:
            return list(itertools.islice(entries, ENTRIES_PER_WRITE))

    def _upload(self, path: Path, root: Path) -> None:
        if not path.is_file():
            return
        name, stat = path.relative_to(root).as_posix(), path.stat()
        stamp, sent = [stat.st_mtime_ns, stat.st_size], self.link.state["files"]
        if stamp not in (sent.get(name), self._tried.get(name)):
            with self._refusable(name), for_long_reading(path) as readable:
                self.client.log_artifact(self.run_id, str(readable), name.rpartition("/")[0] or None)
                self.link.save(files=sent | {name: stamp})
            self._tried[name] = stamp

    def finish(self) -> None:
        """Send the rest and close the run. With no summary, its process was killed."""
        summary = summary_of(self.folder)
        self.push(last=bool(summary))
        check_attempt(self.folder, self.link.attempt)
        if summary and (summary := summary | {"mlflow_run_id": self.run_id}) != self.folder.read_summary():
            write_json(self.folder.summary, summary)
        for path in (self.folder.summary, self.folder.best, self.folder.error):
            self._upload(path, self.folder.path)
        self._log_policy(summary)
        self._describe(summary, status := summary.get("status", "interrupted"))
        self.client.set_terminated(self.run_id, MLFLOW_STATUS[status])
        if self._refused:
            (part, reason), *others = self._refused.items()
            raise Incomplete(f"it refused {part}{f' and {len(others)} more' * bool(others)}: {reason}")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def check_attempt(folder: RunFolder, attempt: str) -> None:
    if read_record(folder.tracking).get("attempt", "") != attempt:
        raise Superseded


def delivery_lock(folder: RunFolder) -> FileLock:
    """One deliverer at a time: a killed run's may still be finishing when the run resumes."""
    return FileLock(folder.delivered.with_suffix(".lock"))


def deliver(folder: RunFolder, uri: str) -> str:
    """Bring MLflow up to date with a run that has stopped, and return the MLflow run's id."""
    with delivery_lock(folder), store.impatient():
        delivery = Delivery(folder, uri)
        delivery.finish()
    return delivery.run_id
