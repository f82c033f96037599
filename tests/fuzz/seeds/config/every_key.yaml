path: ./store
scratch: /mnt/ssd
keep_checkpoints: 3
seed: 18446744073709551615
threads: 4
device: cuda:1
routing: caller
gradient_reduce: sum
timeout: 1.5h
memory: {limit: 1.5 GB, device: 12.5%}
disk: {limit: 2 TB, direct_reads: yes}
optimizer: {type: adam, lr: 1e-3, eps: 1e-6, beta1: 0.8, beta2: 0.99, weight_decay: 0.1}
eviction:
  check_interval: 50
  check_lag: 2
  spread: 10
  sync: local
  triggers:
    FREE_MEM: {below: 5%, target: 2GiB}
    MEM_UTIL: {above: 6GiB, target: 5GiB}
    ID_COUNT: {above: 10M, target: 8_000_000}
    ITERATION: {every: 1e4}
  order: lfu
  action: drop
  half_life: 1d
  expire: {ttl: 7d, min_count: 2, min_l2: 1e-4, triggers: [free_mem, MANUAL]}
  admit_after: 3
tables:
  - {name: user, dim: 64, init: {low: -1, high: 1}}
  - name: item
    dim: 128
    dtype: fp16
    pooling: mean
    features: [cart, {name: history, pooling: none}]
    init: {type: normal, mean: 0, std: 0.01}
    optimizer: sgd
    eviction: {half_life: 5000 steps, expire: {}, triggers: {id_count: off}}
