"""Chunked GDN prefill at K = V = 128, on the tensor cores.

Within a chunk of 64 tokens let G be the running sum of the log decay, D[t, s] = exp(G_t - G_s)
for s <= t, and S the state before the chunk. With the tokens as rows, the recurrence is

    R = V - exp(G) K S^T                              what the old state does not predict
    T = (I + strictly lower(beta K K^T * D))^-1 beta  the tokens' effect on one another
    O = exp(G) Q S^T + (Q K^T * D) T R
    S' = exp(G_last) S + (exp(G_last - G) T R)^T K

`prepare` does what does not involve S, for all chunks at once: the two 64 x 64 matrices that
multiply R. `scan` then takes each sequence through its chunks with S in registers. `split` lets
several SMs share one sequence. Only decays of the form exp(G_t - G_s) with s <= t are computed, so
none overflows.
"""
