# PQN on MinAtar's Breakout. Needs `pip install minatar`, which is GPL.
# It runs for a tenth of the paper's steps, and so with a quarter of its rollout and twice its learning rate.
# A resumed run is not exact, since MinAtar carries its sticky action over a reset.
steps: 999_424
model:
  class_path: PQN
  init_args:
    lr: 1e-3
    epochs: 2
    minibatches: 8
    hidden: []
    encoder_kwargs: {board: true}
data:
  env: minatar.gym:BaseEnv
  env_kwargs: {game: breakout, use_minimal_action_set: true}
  num_envs: 64
  rollout_steps: 16
eval:
  every: 50_000
  video: never
