model: example/format-1
data: labels.jsonl
eval_data: 12
max_steps: 5
chat_template: chatml
special_tokens: ["<answer>"]
patience: 5
lora: {r: 2, targets: [q_proj, v_proj]}
precision: fp32
output: runs
