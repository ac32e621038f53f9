"""The arithmetic of a fused attention kernel, on tensors laid out as [batch, sequence, head, dimension].

`state` is the generator's seed and offset. The backward gets its mask from that, and its probabilities from the saved
log-sum-exp, so an error in any saved tensor reaches the gradients.
"""

import itertools

import torch

from ckpt.software_gpu.values.launch import Philox


def forward(q, k, v, scale, causal, dropout, state):
    """The output and the log-sum-exp."""
    q, k, v = _by_head(q, k, v)
    scores = _scores(q, k, scale, causal)
    out = (scores.softmax(-1) * _mask(scores, dropout, state)) @ v
    return out.transpose(1, 2), scores.logsumexp(-1)


def backward(dout, q, k, v, out, lse, scale, causal, dropout, state):
    groups = k.shape[2]
    q, k, v, dout, out = _by_head(q, k, v, dout, out)
    weights = (_scores(q, k, scale, causal) - lse[..., None]).exp()
    mask = _mask(weights, dropout, state)
    dscores = scale * weights * (dout @ v.mT * mask - (dout * out).sum(-1, keepdim=True))
    dk, dv = (grad.unflatten(1, (groups, -1)).sum(2) for grad in (dscores.mT @ q, (weights * mask).mT @ dout))
    return [grad.transpose(1, 2) for grad in (dscores @ k, dk, dv)]


def ragged_forward(q, k, v, starts_q, starts_k, scale, causal, dropout, state):
    """On sequences that lie end to end. With no starts, the same as `forward`."""
    if starts_q is None:
        return forward(q, k, v, scale, causal, dropout, state)
    results = [
        forward(q[None, rows], k[None, keys], v[None, keys], scale, causal, dropout, state + rows.start)
        for rows, keys in _sequences(starts_q, starts_k)
    ]
    return torch.cat([out[0] for out, _ in results]), torch.cat([lse[0] for _, lse in results], -1)


def ragged_backward(dout, q, k, v, out, lse, starts_q, starts_k, scale, causal, dropout, state):
    if starts_q is None:
        return backward(dout, q, k, v, out, lse, scale, causal, dropout, state)
    results = []
    for rows, keys in _sequences(starts_q, starts_k):
        tensors = dout[rows], q[rows], k[keys], v[keys], out[rows], lse[:, rows]
        results.append(backward(*(tensor[None] for tensor in tensors), scale, causal, dropout, state + rows.start))
    return [torch.cat(grads, 1)[0] for grads in zip(*results, strict=True)]


def _sequences(*starts):
    return zip(*(itertools.starmap(slice, itertools.pairwise(s.tolist())) for s in starts), strict=True)


def _by_head(*tensors):
    heads = tensors[0].shape[2]
    return [t.float().repeat_interleave(heads // t.shape[2], 2).transpose(1, 2).contiguous() for t in tensors]


def _scores(q, k, scale, causal):
    scores = scale * q @ k.mT
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1 + k.shape[2] - q.shape[2])
    return scores.masked_fill(future, -torch.inf) if causal else scores


def _mask(like, dropout, state):
    if not dropout:
        return 1.0
    return (torch.rand(like.shape, generator=Philox(*state.tolist()).cpu_generator()) >= dropout) / (1 - dropout)
