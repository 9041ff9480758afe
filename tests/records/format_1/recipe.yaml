model: example/format-1
data: rows.jsonl
eval_data: 0.25
lora: {r: 2, targets: [q_proj, v_proj]}
max_steps: 4
learning_rate: 1e-2
precision: fp32
output: runs
trainer: {warmup_steps: 1}
