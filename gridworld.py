"""A 4x4 world, and the pattern for an environment of your own: a gym.Env and one gym.register call.

python dqn_lunar.py --env-id gridworld:GridWorld-v0 --total-timesteps 2e4 --exploration-fraction 0.5

start  .    .    0.7       Each step pays for the cell that it ends in, every time.
.      .    0.2  .         The 5 ends the episode; otherwise it is cut off after 20 steps.
.      .    .    .         At gamma 0.99 the best policy stays on the 0.7, and returns 12.6.
0.3    .    .    5
"""

from typing import Any

import gymnasium as gym
import numpy as np

REWARDS = {3: 0.7, 6: 0.2, 12: 0.3, 15: 5.0}
GOAL = 15
MOVES = [(-1, 0), (1, 0), (0, -1), (0, 1)]  # up, down, left, right


class GridWorld(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(self, render_mode: str | None = None) -> None:
        self.observation_space = gym.spaces.Discrete(16)
        self.action_space = gym.spaces.Discrete(len(MOVES))
        self.render_mode = render_mode
        self.cell = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)  # This seeds self.np_random. Draw from that alone, and runs resume exactly.
        self.cell = 0
        return self.cell, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        row, column = divmod(self.cell, 4)
        down, right = MOVES[action]
        self.cell = 4 * min(max(row + down, 0), 3) + min(max(column + right, 0), 3)
        # The time limit is not termination: gym.register adds it, as truncation.
        return self.cell, REWARDS.get(self.cell, 0.0), self.cell == GOAL, False, {}

    def render(self) -> Any:
        """Only --capture-video needs this. Richer cells are more orange, and the agent is blue."""
        cells = np.full((16, 3), 245, np.uint8)
        for cell, reward in REWARDS.items():
            cells[cell] = 245, 220 - 20 * reward, 150 * max(0, 1 - reward)
        cells[self.cell] = 0, 114, 178
        return cells.reshape(4, 4, 3).repeat(64, axis=0).repeat(64, axis=1)


gym.register("GridWorld-v0", entry_point=f"{__name__}:GridWorld", max_episode_steps=20)
