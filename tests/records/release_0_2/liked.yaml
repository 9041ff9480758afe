model: example/format-1
method: kto
data: feedback.jsonl
max_steps: 4
lora: {r: 2, targets: [q_proj, v_proj]}
precision: fp32
output: runs
