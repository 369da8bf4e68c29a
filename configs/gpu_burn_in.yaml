# harness bench --config gpu_burn_in
# Two million forward and backward passes, which take many hours. --seconds ends it sooner.
format: 1
model: torchvision:vgg16_bn
data: synthetic
batch_size: 60
bench:
  precision: 16-true
  kind: forward_backward
  steps: 2000000
