# CrossQ for MuJoCo on a CPU. The paper's critics are 2,048 wide. Needs the mujoco extra.
steps: 1e6
model:
  class_path: CrossQ
  init_args:
    critic_hidden: [256, 256]
data:
  env: HalfCheetah-v4
  warmup_steps: 5000
eval:
  every: 5000
  episodes: 5
