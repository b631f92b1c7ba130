"""Loading a model, and running it piece by piece.

Axes, here and in `patching`:

    token    the tokens of a batch, packed end to end with no padding (see `frame`)
    row      a sequence of the batch
    head     a query head; under grouped-query attention each gets its own copy of k and v
    d_head, d_model, vocab
    ...      any leading axes: exact patching runs many variants of one batch at once
"""
