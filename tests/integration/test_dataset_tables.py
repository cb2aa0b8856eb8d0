"""A CSV or Parquet table gives the table of a clean file of arrays."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lightning_rl.data.datasets.opening import open_table
from lightning_rl.errors import ConfigError
from tests.support.logs import assert_same, episodes, frame, joined, saved, written

PARTS = episodes()
CLEAN, BLIND = joined(PARTS), joined(PARTS, ["next_observations"])
LOG, LEAN = frame(PARTS), frame(PARTS, successors=False)
either_format = pytest.mark.parametrize("path", ["log.csv", "log.parquet"])


@pytest.mark.parametrize("path", ["log.csv", "LOG.CSV", "log.csv.gz", "log.parquet"])
def test_usual_names_need_no_option(path, caplog):
    assert open_table(written(LOG, path)).fingerprint == open_table(saved(CLEAN)).fingerprint
    assert "not read" not in caplog.text


def test_numbered_columns_go_by_their_numbers():
    parts = episodes(width=12)
    path = written(frame(parts).sort_index(axis=1))
    for columns in (None, {"observations": "obs_*"}):
        assert_same(open_table(path, columns=columns), joined(parts))


@either_format
def test_the_option_names_columns_by_list_or_pattern(path, caplog):
    names = {"obs_0": "s.z", "obs_1": "s.y", "obs_2": "rate [1/s]", "action": "u", "terminated": "Game over"}
    written(LEAN.rename(columns=names), path)
    columns = {"observations": ["s.*", "rate [1/s]"], "actions": "u"}
    assert open_table(path, columns=columns).lacks == ["terminals"]
    assert "has Game over, which is not read" in caplog.text
    assert_same(open_table(path, columns=columns | {"terminals": "Game over"}), BLIND)


def test_a_column_left_beside_numbered_ones_is_noticed(caplog):
    open_table(written(LEAN.assign(obs_speed=1.5, episode_return=2)))
    assert "has obs_speed, which is not read" in caplog.text and "episode_return" not in caplog.text


@either_format
@pytest.mark.parametrize("form", [np.ndarray.tolist, np.asarray])
def test_a_cell_may_hold_a_list(path, form):
    lists = {key: list(map(form, CLEAN[key])) for key in ("observations", "next_observations", "actions")}
    with np.printoptions(precision=12, linewidth=30):
        assert_same(open_table(written(pd.DataFrame(CLEAN | lists), path)), CLEAN)


def test_parquets_structs_are_parts_and_its_nested_lists_keep_their_shape():
    grids = np.arange(28 * 4.0).reshape(28, 2, 2)
    cells = [
        {"grid": x.tolist(), "at": y.tolist()} for x, y in zip(grids, BLIND["observations"], strict=True)
    ]
    log = LEAN.filter(regex="^(?!obs)").assign(obs=cells, episode=LEAN.episode.astype(str).astype("category"))
    clean = BLIND | {"observations/grid": grids, "observations/at": BLIND["observations"]}
    del clean["observations"]
    assert_same(open_table(written(log, "log.parquet")), clean)


INTERLEAVED = LEAN.sort_values(["step", "episode"])
ORDERS = {
    "interleaved": INTERLEAVED,
    "interleaved, by ids alone": INTERLEAVED.drop(columns=["step", "truncated"]).assign(
        episode=lambda x: [f"é{9 - at}" for at in x.episode]
    ),
    "ids that each copy counts": INTERLEAVED.assign(
        env_id=lambda x: x.episode % 4, episode=lambda x: x.episode // 4
    ),
    "each episode backwards": LEAN.sort_values(["episode", "step"], ascending=[True, False]),
    "two sittings with the same ids": LEAN.assign(episode=LEAN.episode % 4).drop(columns="truncated"),
    "a count that restarts": LEAN.drop(columns=["episode", "truncated"]),
}


@either_format
@pytest.mark.parametrize("name", ORDERS)
def test_rows_are_sorted_into_episodes(name, path):
    assert_same(open_table(written(ORDERS[name], path)), BLIND)


@either_format
@pytest.mark.parametrize("flagged", ["step", "closing row"])
def test_an_episodes_last_observation_may_have_a_row_of_its_own(path, flagged):
    ends = LOG.groupby("episode").tail(1)
    closing = ends.filter(regex="^(next|episode|step)").rename(columns=lambda x: x.removeprefix("next_"))
    log = LEAN.drop(columns="truncated").astype({"terminated": "boolean"})
    if flagged != "step":
        closing, log = closing.assign(terminated=ends.terminated), log.assign(terminated=False)
    log = pd.concat([log, closing.assign(step=closing.step + 1)]).sort_values(["step", "episode"])
    assert_same(open_table(written(log, path)), CLEAN)


@pytest.mark.parametrize(("yes", "no"), [(1, 0), (1.0, 0.0), ("TRUE", "FALSE"), ("yes", "no")])
def test_flags_in_any_spelling(yes, no):
    log = LEAN.assign(**{name: np.where(LEAN[name], yes, no) for name in ("terminated", "truncated")})
    assert_same(open_table(written(log)), BLIND)


def test_whole_numbers_in_text_are_choices_however_they_are_written():
    choices = np.arange(28) % 3
    assert_same(open_table(written(LEAN.assign(action=choices * 1.0))), BLIND | {"actions": choices})


def test_a_clock_that_never_restarts_says_nothing_of_episodes():
    for clock in (np.arange(28) / 50, 0.02):
        table = open_table(written(LEAN.filter(regex="obs|action").assign(timestep=clock)))
        assert "ends" in table.lacks and np.array_equal(table.obs["observation"], BLIND["observations"])


def test_tasks_that_look_alike_are_one_and_a_change_within_an_episode_is_noticed(caplog):
    log = LEAN.assign(task=["café run", "cafe\u0301\xa0run"] * 14)
    assert open_table(written(log)).tasks == ["café run"] and "is cut" not in caplog.text
    log.loc[5:, "task"] = "other"
    assert open_table(written(log)).tasks == ["café run", "other"]
    assert "has another task in row 7 than a step earlier" in caplog.text


TEXT = LEAN.to_csv(index=False)
HEADER, *LINES = TEXT.splitlines()
SAVINGS = {
    "Windows": ("\ufeff" + TEXT.replace("\n", "\r\n")).encode(),
    "decimal commas": LEAN.to_csv(index=False, sep=";", decimal=",").encode(),
    "tabs and an index": LEAN.to_csv(sep="\t").encode(),
    "blanks and capitals": "\n".join(["", HEADER.upper(), "", *LINES[:9], "  ", "," * 8, *LINES[9:], "", ""])
    .replace(",", ", ")
    .encode(),
    "appended to": "\n".join([HEADER, *LINES[:9], HEADER, *LINES[9:]]).encode(),
    "a note in Latin-1": LEAN.assign(größe="ä, b\nc").to_csv(index=False).encode("latin-1"),
}


@pytest.mark.parametrize("name", SAVINGS)
def test_text_as_people_save_it(name):
    Path("log.csv").write_bytes(SAVINGS[name])
    assert_same(open_table("log.csv"), BLIND)


def spoiled(column, value, row=5):
    log = LEAN.astype({column: object})
    log.at[row, column] = value
    return log


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (spoiled("obs_1", None), "row 7 of the column obs_1 is empty"),
        (spoiled("action", None), "row 7 of the column action is empty"),
        (spoiled("episode", None), "row 7 of the column episode is empty"),
        (spoiled("reward", "N/A"), "row 7 of the column reward holds N/A, not a number"),
        (spoiled("reward", "1,5"), "row 7 of the column reward holds 1,5, not a finite number"),
        (spoiled("obs_0", np.inf), "row 7 of the column obs_0 holds inf, not a finite number"),
        (spoiled("terminated", 2), "row 7 of the column terminated holds 2, not 0, 1, true or false"),
        (
            spoiled("action", None).assign(reward=spoiled("reward", None).reward),
            "row 7 of the column action is empty, as only",
        ),
        (
            "\n" + spoiled("obs_1", None).to_csv(index=False).replace("\n", "\n\n \n", 1),
            "row 10 of the column obs_1",
        ),
        (LEAN.iloc[[0, 1, 1, 2]], "step does not rise from row 3 to row 4"),
        (INTERLEAVED.assign(episode=lambda x: x.episode // 2), "name all that tells episodes apart"),
        (LEAN.rename(columns={"obs_2": "obs_1"}), "several columns named obs_1"),
        (
            LEAN.rename(columns={"action": "u"}),
            "lacks actions. It has episode, step, obs_0, .* --data.columns.actions",
        ),
        ("My log" + "," * 8 + "\n" + TEXT, "first row must name the columns, with no title above it"),
        ("\n".join(LINES), "first row must name the columns"),
        ("obs;action\n0,5;1\n1.234;0", "row 3 of the column obs holds 1.234, .* thousands separator"),
        (LEAN[:0], "it has no steps"),
        ("", "it is empty"),
        ("My log\n" + TEXT, r"row 2 has 9 cell\(s\), but the first row, which must name the columns, has 1"),
        (TEXT[:-30], r"row 29 has \d cell"),
        (TEXT.encode("utf-16"), "Save it as CSV UTF-8"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_faulty_table_is_refused_with_its_place(text, message):
    text = text.to_csv(index=False) if isinstance(text, pd.DataFrame) else text
    Path("log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(ConfigError, match=f"Cannot use the data set log.csv: .*{message}"):
        open_table("log.csv")


@pytest.mark.parametrize(
    ("cell", "message"),
    [(None, "is empty"), ([1.0], "a list of 1 where earlier ones have 2"), ([1.0, None], "not finite")],
)
def test_a_faulty_list_is_refused_with_its_place(cell, message):
    log = pd.DataFrame({"obs": [[0.5, 1.0], [0.5, 1.0], cell, [0.5, 1.0]], "action": [0, 1, 0, 1]})
    with pytest.raises(ConfigError, match=f"row 3 of the column obs .*{message}"):
        open_table(written(log, "log.parquet"))
