model: example/seeing
data: ./images
image_size: 32
max_steps: 4
lora: {r: 2, targets: [q_proj, v_proj]}
precision: fp32
output: runs
