# A quadruped follows a joystick, with a privileged critic, on a CPU. Needs the envpool extra.
steps: 10_000_000
model:
  class_path: PPO
  init_args:
    actor_obs: [state]
    critic_obs: [privileged_state]
    lr: 0.0003
    lr_schedule: linear
    gamma: 0.97
    epochs: 4
    minibatches: 8
    value_coef: 1.0
    entropy_coef: 0.01
    log_std_init: -1.2  # More noise topples it, and the task pays nothing below 0.
    advantages_over: rollout
    max_grad_norm: 1.0
    hidden: [256, 128, 64]
    activation: elu
data:
  env: Go1JoystickFlatTerrain-v1
  vectorization: envpool
  # Under the task's own weights, first steps cost more than they earn, and it learns only to stand and turn.
  env_kwargs: {num_threads: 1, tracking_lin_vel_scale: 4.0, tracking_ang_vel_scale: 1.5}
  num_envs: 48  # Each takes 80 MiB.
  rollout_steps: 128
  info_keys: [reward_tracking_*]
eval:
  every: 500_000
  episodes: 20
