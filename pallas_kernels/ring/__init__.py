"""Kernels that keep a state as a checkpoint plus a ring of records.

With checkpoint S0 and records (d_j, k_j, g_j), oldest first, the state is

    S = S0 diag(A) + sum_j d_j (w_j * k_j)^T
    w_j = exp(sum of the later g),  A = exp(sum of all g)

A token needs only S k and S q, so a step reads S0 once and writes one small record. S itself is
formed, and written back, only when the ring is full.

A block owns one value head of one row. S0 goes straight to shared memory by TMA while the threads
work on the records, and is then multiplied with float32 accuracy. Vectors are held one channel a
thread. GDN is KDA with the same gate in every channel.

An SM holds only two to five blocks, so a kernel is as fast as a block's longest chain of dependent
instructions and loads is short. Scalar work is therefore done once, by one warp, beside the rest.
"""
