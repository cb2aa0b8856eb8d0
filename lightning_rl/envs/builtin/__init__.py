"""Our own small tasks, under `LightningRL/`."""

import gymnasium as gym

gym.register("LightningRL/BitFlip-v0", f"{__name__}.bit_flip:BitFlip")
gym.register("LightningRL/Catch-v0", f"{__name__}.catch:Catch")
gym.register("LightningRL/Lock-v0", f"{__name__}.lock:Lock", max_episode_steps=50)
gym.register("LightningRL/Point-v0", f"{__name__}.point:Point", max_episode_steps=20)
gym.register("LightningRL/Reach-v0", f"{__name__}.reach:Reach")
gym.register("LightningRL/ReachPictures-v0", f"{__name__}.reach:Reach", kwargs={"view": "pictures"})
gym.register("LightningRL/ReachScene-v0", f"{__name__}.reach:Reach", kwargs={"view": "scene"})
gym.register("LightningRL/Rooms-v0", f"{__name__}.rooms:Rooms")
