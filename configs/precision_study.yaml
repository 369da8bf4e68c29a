# harness compare --config precision_study
# Five paired runs of 100 steps of VGG16 on CIFAR-10, each followed by a test.
format: 1
seed_everything: 7
model:
  class_path: vgg16
  init_args:
    lr: 0.01
    batchnorm_init: uniform
data:
  class_path: cifar10
  init_args:
    batch_size: 128
    mean: 0.5
    std: 0.5
    drop_last: true
    val_fraction: 0
trainer:
  max_steps: 100
compare:
  precision: [32, 16-mixed, 16-master]
  loss_scale: {16-master: 128}
  repeats: 5
