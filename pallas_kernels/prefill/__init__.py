"""Chunked prefill for GDN and KDA, on the tensor cores.

Within a chunk of 64 tokens let G be the running sum of the log decay, and S the state before the
chunk. Write <x, y>[t, s] for the sum over channels of x_t y_s exp(G_t - G_s), where s <= t. With
the tokens as rows, the recurrence is

    R = beta (V - (exp(G) K) S^T)                    what the old state does not predict
    T = (I + beta strictly lower <K, K>)^-1          the tokens' effect on one another
    O = (exp(G) Q) S^T + (<Q, K> T) R
    S' = exp(G_last) S + R^T (T^T exp(G_last - G) K)

`prepare` does what does not involve S: the two mixers, which are the matrices that multiply R.
`advance` then takes S through the chunk, in registers. `gdn` and `kda` form the inner products in
such a way that no gate makes them overflow.

Where keys repeat, the terms of a product with T cancel, and any rounding before that is magnified.
So T is kept to twice float16's precision, and only the finished mixers are rounded.
Where even that is too coarse, `exact` does a chunk's work token by token.

There are three forms. `fused` does both steps in one block, which suits many sequences. `scan` has
other SMs prepare the chunks, which suits long ones; its bits are the same. `split` also cuts a
sequence into pieces that advance at once.
"""
