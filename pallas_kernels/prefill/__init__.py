"""Prefill for GDN and KDA on the tensor cores, in steps of 16 tokens.

Within a step let G be the running sum of the log decay, and S the state before the step. Write
<x, y>[t, s] for the sum over channels of x_t y_s exp(G_t - G_s), where s <= t. With the tokens as
rows, the recurrence is

    R = beta (V - (exp(G) K) S^T)                    what the old state does not predict
    T = (I + beta strictly lower <K, K>)^-1          the tokens' effect on one another
    O = (exp(G) Q) S^T + (<Q, K> T) R
    S' = exp(G_last) S + R^T (T^T exp(G_last - G) K)

`prepare` does what does not involve S: the two mixers, which are the matrices that multiply R.
Its work for a token grows with the step, and at 16 one warp does it without waiting for another.
`gdn` and `kda` form the inner products in such a way that no gate makes them overflow. `advance`
then takes S through the step, in a warpgroup's registers.

Where keys repeat, the terms of a product with T cancel, and any rounding before that is magnified.
So T is kept to twice float16's precision, and only the finished mixers are rounded.
Where even that is too coarse, `exact` does a step's work token by token.

`pipeline` joins those roles in a block, which runs on from one job into the next. There are two
forms. In `whole` a job is a head of a sequence, and the blocks take the longest from a `queue`.
A long one gets a crew of blocks, in which some prepare, and hand their steps through a `relay` to
each `receiver`. `split` cuts a sequence into pieces that advance at once, after a `summary` of each
and a `chain` of those have found their first states. For training, `retreat` takes the place of
`advance`.
"""
