"""MNIST, CIFAR and the other classic image sets, as they are published."""
