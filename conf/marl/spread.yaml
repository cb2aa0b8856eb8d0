# PPO with a shared policy for three particles that must cover three landmarks. Needs the pettingzoo extra.
# Each sees the others, and --agents.central_critic true only slows learning here.
steps: 400_000
model:
  class_path: PPO
  init_args:
    lr: 2e-3
    lr_schedule: linear
    gamma: 0.9
    gae_lambda: 0.7
    epochs: 6
    batch_size: 500
    entropy_coef: 0.03
data:
  env: mpe2.simple_spread_v4:parallel_env
  num_envs: 40
  rollout_steps: 25
eval:
  every: 40_000
  episodes: 100
