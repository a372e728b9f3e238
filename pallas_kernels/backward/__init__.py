"""The delta rule's gradients, for GDN and KDA.

Training runs prefill's pipeline twice, over the `documents` of a batch. The forward one of those
`scans` keeps the state S before every chunk of 64 tokens, and each token's error R. The backward
one finds the gradient P of the state after the chunk, and the gradient D of what each token writes.
Then the `chunks` are independent. With the names of `prefill`, and exp(G_last - G) written as E:

    R = V - (exp(G) K) S^T - <K, K> (beta R)      what the state before a token does not predict
    D = (E K) P^T + <Q, K>^T dO - <K, K>^T (beta D)
    dV = beta D,    dbeta = the row sums of R * D
    d<Q, K> = dO (beta R)^T,    d<K, K> = -(beta D) (beta R)^T
    dQ = exp(G) dO S + (by the pairs),    dK = E (beta R) P - exp(G) (beta D) S + (by the pairs)

Here <K, K> is strictly lower. The scans solve the first two equations step by step, so no chunk is
inverted, and each of S and P is read once. `writes` has the third line, and `vectors` the rest.
`gdn` and `kda` have all that involves the decays.

A token's log decay acts on whatever passes it: from S or an earlier token, to P, itself or a later
one. That is a running sum, to which a pair adds at one end what it takes away at the other. Both
ends have the same rounded factors, so they cancel in float32. A token's pair with itself passes
nothing and stays out, or its rounding would drown the gradient of a strong decay. Where
rounding drowns GDN's all the same, the `audit` finds that, and `repair` computes it again.
"""
