model: example/format-1
data: labels.jsonl
eval_data: 12
max_steps: 6
sweep: {learning_rate: [1e-3, 1e-1]}
lora: {r: 2, targets: [q_proj, v_proj]}
precision: fp32
output: runs
