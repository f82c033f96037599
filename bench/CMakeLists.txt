# ebbkv-bench
