# BERT-base cut to its largest 10% of weights and fine-tuned on SQuAD with RigL; give --data.path
base: squad-base
train: {epochs: 6}
optimizer: {lr: 1.5e-4}
sparsity: {density: 0.1, method: rigl, every: 100, ratio: 0.1, until: 0.75}
