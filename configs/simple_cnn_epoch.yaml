# harness compare --config simple_cnn_epoch
# Seconds for one CIFAR-10 epoch of simple_cnn: the row "Train s".
# At this rate some seeds diverge, in plain PyTorch too. A lower --lr takes the same time.
format: 1
model:
  class_path: simple_cnn
  init_args:
    lr: 0.1
    weight_decay: 1.0e-4
data:
  class_path: cifar10
  init_args:
    batch_size: 128
    mean: [0.4914, 0.4822, 0.4465]
    std: [0.2470, 0.2435, 0.2616]
    val_fraction: 0
trainer:
  max_epochs: 1
compare:
  precision: [32, 16-mixed]
  repeats: 3
