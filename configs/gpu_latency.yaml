# harness bench --config gpu_latency
# Inference, and forward and backward, of torchvision's VGG16 with BatchNorm in single, half and double precision.
format: 1
model: torchvision:vgg16_bn
data: synthetic
batch_size: 60
bench:
  precision: [32, 16-true, 64]
  kind: [inference, forward_backward]
