model: example/encoder
data: orders.jsonl
columns: {prompt: text, completion: [thing, count, size]}
eval_data: 12
max_steps: 30
learning_rate: 0.01
precision: fp32
output: runs
