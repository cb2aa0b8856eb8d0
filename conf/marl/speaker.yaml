# A speaker that sees the goal must tell a listener, which moves. Each has its own policy. Needs the pettingzoo extra.
steps: 150_000
model:
  class_path: PPO
  init_args:
    lr: 2e-3
    lr_schedule: linear
    gamma: 0.9
    gae_lambda: 0.9
    epochs: 6
    batch_size: 250
    entropy_coef: 0.01
data:
  env: mpe2.simple_speaker_listener_v4:parallel_env
  num_envs: 40
  rollout_steps: 25
agents:
  central_critic: true
eval:
  episodes: 20
