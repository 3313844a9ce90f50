# The same sparse MLP as fashion-rigl, on MNIST
base: fashion-rigl
data: {name: mnist}
