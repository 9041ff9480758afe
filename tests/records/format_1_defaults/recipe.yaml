model: example/format-1
data: rows.jsonl
lora: {r: 2, targets: [q_proj, v_proj]}
batch_size: 20
precision: fp32
output: runs
