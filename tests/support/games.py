"""Small PettingZoo games whose right answers are known."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from pettingzoo import AECEnv, ParallelEnv

SPREAD = "mpe2.simple_spread_v4:parallel_env"
SPEAKER = "mpe2.simple_speaker_listener_v4:parallel_env"
TICTACTOE = "pettingzoo.classic.tictactoe_v3:env"


class Game:
    metadata = {"name": "game"}  # noqa: RUF012
    render_mode = None

    def observation_space(self, agent):
        return self.sees[agent] if isinstance(self.sees, dict) else self.sees

    def action_space(self, agent):
        return self.does[agent] if isinstance(self.does, dict) else self.does

    def close(self):
        pass


class Turns(Game, AECEnv):
    """A subclass's `play` gives the rewards of a move, and selects the next agent."""

    def begin(self, agents):
        self.agents, self.agent_selection = [], agents[0]
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = {}, {}, {}, {}
        self.infos = {}
        for agent in agents:
            self.admit(agent)

    def admit(self, agent):
        self.agents.append(agent)
        self.rewards[agent] = self._cumulative_rewards[agent] = 0
        self.terminations[agent] = self.truncations[agent] = False
        self.infos[agent] = {}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self._cumulative_rewards[agent] = 0
        paid = self.play(agent, action)
        self.rewards = {name: paid.get(name, 0) for name in self.agents}
        self._accumulate_rewards()
        return self._deads_step_first()


class Scripted(Turns):
    """An agent sees the time and its own number. `c` dies, `a` moves twice running, and `d` joins late."""

    possible_agents = ("a", "b", "c", "d")
    sees, does = Box(0, 9, (2,)), Discrete(50)
    MOVES = (
        ("a", {"a": 1, "b": 10}),
        ("b", {"a": 2}),
        ("c", {"b": 20, "c": 100}),
        ("a", {"a": 3, "c": -200}),
        ("a", {"b": 30}),
        ("d", {"a": 4}),
        ("b", {"a": -5, "b": 40, "d": 7}),
    )

    def __init__(self, times_out=False):
        self.times_out, self.taken, self.shown = times_out, [], np.zeros(2, np.float32)

    def reset(self, seed=None, options=None):
        self.time = 0
        self.begin(["a", "b", "c"])

    def observe(self, agent):
        self.shown[:] = self.time, self.possible_agents.index(agent)  # One array, as many reuse theirs.
        return self.shown

    def play(self, agent, action):
        self.taken.append((agent, int(action)))
        paid, self.time = self.MOVES[self.time][1], self.time + 1
        if self.time == 4:
            self.terminations["c"] = True
        if self.time == 5:
            self.admit("d")
        if self.time == 7:
            (self.truncations if self.times_out else self.terminations).update(
                dict.fromkeys(self.agents, True)
            )
        self.agent_selection = self.MOVES[self.time % 7][0]
        return paid


class Lives(Game, ParallelEnv):
    """In four steps, `a` lives on, `b` dies after two, and `c` joins after one. It pays the time."""

    possible_agents = ("a", "b", "c")
    sees, does = Box(0, 2000, (2,)), Discrete(2)

    def __init__(self, keeps_dead=False, offset=0):
        self.keeps_dead, self.offset = keeps_dead, offset

    def seen(self):
        return {x: np.float32([self.offset + self.time, "abc".index(x)]) for x in self.agents}

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["a", "b"]
        return self.seen(), {}

    def step(self, actions):
        self.time += 1
        assert list(actions) == [["a", "b"], ["a", "b", "c"], ["a", "c"], ["a", "c"]][self.time - 1]
        self.agents = [*self.agents, "c"] if self.time == 1 else self.agents
        seen, infos = self.seen(), {x: {"log/number": "abc".index(x)} for x in actions}
        terminated = {x: x == "b" and self.time >= 2 for x in self.agents}
        truncated = {x: self.time == 4 and not terminated[x] for x in self.agents}
        if not self.keeps_dead:
            self.agents = [x for x in self.agents if not (terminated[x] or truncated[x])]
        return seen, dict.fromkeys(actions, self.time), terminated, truncated, infos


class Echo(Game, ParallelEnv):
    """For three steps, each agent is paid for repeating the sign that it sees. The best return is 3."""

    possible_agents = ("left_0", "left_1")

    def __init__(self, continuous=False, form="box", agents=2):
        self.possible_agents = [f"left_{n}" for n in range(agents)]
        self.does, self.form = Box(-1, 1, (1,)) if continuous else Discrete(2), form
        sign = Box(-1, 1, (1,))
        self.sees = {"box": sign, "dict": Dict(sign=sign), "tuple": Tuple([sign, Discrete(2)])}[form]

    def draw(self):
        self.signs = {x: self.rng.choice([-1, 1], 1).astype(np.float32) for x in self.agents}
        return {x: {"box": s, "dict": {"sign": s}, "tuple": (s, 0)}[self.form] for x, s in self.signs.items()}

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        return self.draw(), {}

    def step(self, actions):
        rewards = {x: pay(self.signs[x], action) for x, action in actions.items()}
        self.time += 1
        seen, over = self.draw(), dict.fromkeys(self.agents, self.time == 3)
        self.agents = [] if self.time == 3 else self.agents
        return seen, rewards, over, dict.fromkeys(over, False), {}


def pay(sign, action):
    return float((sign[0] > 0) == (np.ravel(action)[0] > 0))


class Relay(Turns):
    """`Echo` in turns. A move is paid only in the next step, which is the other's. The best return is 3."""

    possible_agents = ("x_0", "x_1")
    sees = Box(-1, 1, (1,))

    def __init__(self, continuous=False, masked=False):
        self.does, self.masked = Box(-1, 1, (1,)) if continuous else Discrete(3 if masked else 2), masked

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.owed = np.random.default_rng(seed), 0, {}
        self.begin(self.possible_agents)
        self.draw()

    def draw(self):
        self.sign = self.rng.choice([-1, 1], 1).astype(np.float32)
        self.infos = {x: {} for x in self.agents}
        if self.masked:
            self.infos[self.agent_selection]["action_mask"] = np.int8([1, 1, 0])

    def observe(self, agent):
        return self.sign

    def play(self, agent, action):
        assert not self.masked or action < 2
        paid, self.owed, self.time = self.owed, {agent: pay(self.sign, action)}, self.time + 1
        self.agent_selection = self.possible_agents[self.time % 2]
        self.draw()
        if self.time < 6:
            return paid
        self.terminations = dict.fromkeys(self.agents, True)
        return paid | self.owed


class Signal(Game, ParallelEnv):
    """Only the speaker sees which of three doors pays, and the listener hears its word a step later."""

    possible_agents = ("speaker_0", "listener_0")
    sees = {"speaker_0": Discrete(3), "listener_0": Discrete(5)}  # noqa: RUF012
    does = {"speaker_0": Discrete(4), "listener_0": Discrete(3)}  # noqa: RUF012

    def reset(self, seed=None, options=None):
        self.door, self.word = int(np.random.default_rng(seed).integers(3)), 4
        self.agents = list(self.possible_agents)
        return {"speaker_0": self.door, "listener_0": self.word}, {}

    def state(self):
        return np.eye(3, dtype=np.float32)[self.door]

    def step(self, actions):
        over, self.word = self.word < 4, int(actions["speaker_0"])
        reward = float(over and actions["listener_0"] == self.door)
        self.agents = [] if over else self.agents
        ends = (dict.fromkeys(actions, value) for value in (reward, over, False))
        return {"speaker_0": self.door, "listener_0": self.word}, *ends, {}


class Higher(Game, ParallelEnv):
    """Each names a number, and the higher wins. An agent sees its own seat."""

    possible_agents = (0, 1)
    sees, does = Discrete(2), Discrete(5)

    def reset(self, seed=None, options=None):
        self.agents = [0, 1]
        return {0: 0, 1: 1}, {}

    def step(self, actions):
        lead, self.agents = np.sign(actions[0] - actions[1]), []
        return {0: 0, 1: 1}, {0: lead, 1: -lead}, {0: True, 1: True}, {}, {}


def highest(observation):
    return 4


def lowest(observation):
    return 0


def honest(door):
    return door


def last_allowed(observation, action_mask):
    return np.flatnonzero(action_mask)[-1]
