"""The three operators, token by token, straight from the equations. It shares no code with the package."""

import torch

PAD, START, RESET_TRACE = 1, 2, 4


def unit(x):
    norm = x.norm(dim=-1, keepdim=True)
    alive = norm > 1e-12
    return torch.where(alive, x / torch.where(alive, norm, 1.0), 0.0)


def on_event(events, bit, then, otherwise):
    happens = (events & bit).bool().view(-1, *[1] * (otherwise.ndim - 1))
    return torch.where(happens, then, otherwise)


def apply(matrix, vector):
    return (matrix * vector[..., None, :]).sum(-1)


def surprise_scan(inputs, decay, h, events, gated):
    summaries, surprises = [], []
    for x, event in zip(inputs.unbind(1), events.unbind(1), strict=True):
        h = on_event(event, START, 0.0, h)
        candidate = x[:, 0] * torch.sigmoid(x[:, 0])
        g = torch.sigmoid(x[:, 1] + (candidate - h).abs()) if gated else torch.full_like(h, 0.5)
        h = on_event(event, PAD, h, decay * (1 - g / 2) * h + g * candidate)
        summaries.append(h)
        surprises.append(g.mean(-1))
    return torch.stack(summaries, 1), torch.stack(surprises, 1), h


def trace_scan(addresses, gate, p, events):
    rows = []
    for x, e, event in zip(addresses.unbind(1), gate[..., None].unbind(1), events.unbind(1), strict=True):
        p = on_event(event, START, 0.0, p)
        a = unit(x[:, 0])
        query, key, value = unit(a + 0.15 * x[:, 1]), unit(a + 0.15 * x[:, 2]), a + 0.15 * x[:, 3]
        rows.append((p, value, unit(e * query + (1 - e) * p)))
        p = on_event(event, PAD, p, unit((1 - e) * p + e * key))
        p = on_event(event, RESET_TRACE, 0.0, p)
    return *(torch.stack(column, 1) for column in zip(*rows, strict=True)), p


def memory(write_keys, values, read_keys, rate, log_decay, hops, hop_weights, fast, events, delta):
    recalled = []
    per_token = (x.unbind(1) for x in (write_keys, values, read_keys, rate, hop_weights, events))
    for p, value, query, eta, w, event in zip(*per_token, strict=True):
        fast = on_event(event, START, 0.0, fast)
        error = value - apply(fast, p) if delta else value
        write = (eta[..., None] * error)[..., :, None] * p[..., None, :]
        fast = on_event(event, PAD, fast, log_decay.exp()[:, None, None] * fast + write)
        reads = [apply(fast, query)]
        for hop in hops:
            reads.append(apply(fast, unit(reads[-1] + apply(hop, reads[-1]))))
        recalled.append((torch.stack(reads, -1) * w[:, None, None]).sum(-1))
    return torch.stack(recalled, 1), fast
