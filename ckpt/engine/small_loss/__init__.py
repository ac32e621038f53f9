"""A bit-identical loss that never holds all the logits in float32.

NOTE [The small loss]
A softmax treats each row alone, so it gives the same bits on a few rows at a time. Take Transformers' loss:

    wide = logits.float().view(-1, vocabulary)      # put off: `wide` is a `Pending` tensor, with no memory
    loss = F.cross_entropy(wide, labels)            # the cast and log_softmax run chunk by chunk

Each chunk leaves one number for each row, and `nll_loss` adds those up in its usual order. The backward runs each chunk
again under autograd, and writes the gradient over the logits if nothing else holds them. That is about 2.5 bytes for
each logit in place of 12. The head's matmul stays whole, since a matmul of fewer rows may round differently.

The calls are seen through the class of the logits, `Watched`. A torch function mode would see them too, but the loss
may be in the user's own loop, and a mode cannot take itself off the thread once that is done.

`watcher.py` begins it, `tensors.py` has the two classes, `calls.py` the calls that are recognised, and `program.py`
runs the chunks.
"""
