# Offline meta-RL: a point infers its hidden goal from a few steps of random play.
steps: 2_000
model:
  class_path: MetaAWAC
  init_args:
    lr: 3e-3
    gamma: 0.9
    tau: 0.02
    beta: 0.1
    lr_schedule: linear
    hidden: [64, 64]
data:
  env: LightningRL/Point-v0
  dataset:
    episodes: 40  # Of each task.
    policies: [{policy: random, sticky: 0.7}]
  holdout: 0.2
  tasks:
    - {name: seen-0, set: {angle: 0}}
    - {name: seen-18, set: {angle: 18}}
    - {name: seen-36, set: {angle: 36}}
    - {name: seen-54, set: {angle: 54}}
    - {name: seen-72, set: {angle: 72}}
    - {name: seen-90, set: {angle: 90}}
    - {name: seen-108, set: {angle: 108}}
    - {name: seen-126, set: {angle: 126}}
    - {name: seen-144, set: {angle: 144}}
    - {name: seen-162, set: {angle: 162}}
    - {name: seen-180, set: {angle: 180}}
    - {name: seen-198, set: {angle: 198}}
    - {name: seen-216, set: {angle: 216}}
    - {name: seen-234, set: {angle: 234}}
    - {name: seen-252, set: {angle: 252}}
    - {name: seen-270, set: {angle: 270}}
    - {name: seen-288, set: {angle: 288}}
    - {name: seen-306, set: {angle: 306}}
    - {name: seen-324, set: {angle: 324}}
    - {name: seen-342, set: {angle: 342}}
    # The last fifth is never learned from. Each of these goals is midway between two of the others.
    - {name: unseen-9, set: {angle: 9}}
    - {name: unseen-81, set: {angle: 81}}
    - {name: unseen-153, set: {angle: 153}}
    - {name: unseen-225, set: {angle: 225}}
    - {name: unseen-297, set: {angle: 297}}
eval:
  every: 500
  episodes: 10
