# BERT-large fine-tuned on SQuAD 1.1 or 2.0; give --data.path, a folder with the train and dev files
base: squad-base
model: {pretrained: google-bert/bert-large-uncased}
batch: {size: 24, micro: 2}
optimizer: {lr: 3.0e-5}
