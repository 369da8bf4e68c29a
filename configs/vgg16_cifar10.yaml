# The VGG16 recipe for CIFAR-10. For a folder of images, add --data FOLDER.
format: 1
precision: 16-mixed
test_after_fit: true
model:
  class_path: vgg16
  init_args:
    lr: 0.1
    nesterov: true
    weight_decay: 2.0e-3
    schedule: one_cycle
    label_smoothing: 0.1
    batchnorm_init: uniform
data:
  class_path: cifar10
  init_args:
    batch_size: 512
    mean: [0.4914, 0.4822, 0.4465]
    std: [0.2470, 0.2435, 0.2616]
    flip: true
    shift: 2
    cutout: 8
    drop_last: true
    val_fraction: 0.01
trainer:
  max_epochs: 26
  # Autotuning would take longer than it saves in so short a run. In fp32, turn it on: see docs/studies.md.
  benchmark: false
compare:
  precision: [32, 16-mixed, 16-master]
  repeats: 4
  trainer:
    benchmark: true
