"""The KV cache's bookkeeping: who holds each block, what is valid, and the prefix cache."""
