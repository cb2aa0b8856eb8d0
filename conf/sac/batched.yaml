# SAC on a batched simulator: few, large updates for many steps. Name yours with --data.env.
steps: 1_000_000
model:
  class_path: SAC
  init_args:
    lr: 0.001
    gamma: 0.95
    tau: 0.05
    batch_size: 512
    n_step: 3
    temperature: 0.02
    hidden: [128, 128]
data:
  env: lightning_rl.envs.builtin.servos:Servos
  num_envs: 256
  action_bounds: 1
  random_ages: true
  warmup_steps: 5_000
ratio:
  updates_per_step: 0.004
