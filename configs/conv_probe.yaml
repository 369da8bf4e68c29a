# harness bench --config conv_probe
# One 1×1 convolution, 2048 to 2048 channels, in fp32 and with fp16 weights and fp32 masters.
format: 1
seed_everything: 1
model: conv_probe
data: synthetic
batch_size: 4096
lr: 0.01
bench:
  precision: [32, 16-master]
  kind: [inference, train]
  steps: 300
