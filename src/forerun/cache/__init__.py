"""The KV cache's books: who holds each block, what is valid, and what another prompt can reuse."""
