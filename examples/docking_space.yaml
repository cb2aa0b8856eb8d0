# What `tune` may change in examples/docking.yaml.
model.lr: {low: 3e-4, high: 1e-2, log: true}
model.gamma: {low: 0.9, high: 0.995}
model.epochs: {low: 4, high: 12, step: 4}
