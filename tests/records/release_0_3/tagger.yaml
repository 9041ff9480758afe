model: example/format-1
data: tags.jsonl
eval_data: 12
max_steps: 5
lora: {r: 2, targets: [q_proj, v_proj]}
precision: fp32
output: runs
