# harness bench --config vgg16_step
# Milliseconds for a training step of torchvision's VGG16 on generated 224×224 images.
format: 1
model: torchvision:vgg16
data: synthetic
batch_size: 60
lr: 0.001
bench:
  precision: [32, 16-mixed, 16-master]
  kind: train
