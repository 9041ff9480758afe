model: example/format-1
lora: {r: 2}
data: rows.jsonl
eval_data: {source: rows.jsonl, limit: 4}
system: Never #used
max_length: 64
metrics: [judge.py:is_short]
trainer: {eval_steps: 2}
precision: fp32
learning_rate: 1e-2
max_steps: 6
output: runs
