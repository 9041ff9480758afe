model: runs/warned/6c3605127e
data: plain.jsonl
precision: fp32
learning_rate: 1e-2
max_steps: 6
output: runs
