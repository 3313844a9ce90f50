# A GPT-2-sized transformer on WikiText-103, with 90% of its layers' weights gone; for many cores or hosts
task: language
model: {width: 768, depth: 12, heads: 12, context: 512, dropout: 0.1, embedding: 256}
data:
  path: wikitext-103-raw/wiki.train.raw
  val_path: wikitext-103-raw/wiki.valid.raw
  tokenizer: bpe
  vocab_size: 32768
batch: {size: 64, micro: 2}
train: {epochs: 10}
optimizer: {name: adamw, lr: 2.0e-3, betas: [0.9, 0.95], weight_decay: 0.1, clip_norm: 1.0}
schedule: {name: cosine, warmup: 1000}
sparsity: {density: 0.1, method: rigl, every: 100, ratio: 0.3, until: 0.75}
eval: {every: 0.25 epochs}
