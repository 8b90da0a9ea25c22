"""Long addition in several spellings, and as a dynamic programme in plain PyTorch."""

import torch

import fastfuzzy as ff


def column(k, digits):
    carried = f" + c{k}" if k else ""
    handed_on = f"c{k + 1}" if k + 1 < digits else f"total(i, {digits})"
    return (
        f"a{k} + b{k}{carried} == total(i, {k}) + 10 * {handed_on}",
        f"Digit(i, 0, {k}, a{k}) & Digit(i, 1, {k}, b{k})",
    )


def flat(digits, keyword="sum"):
    variables = [f"a{k}, b{k}" for k in range(digits)] + [f"c{k} < 2" for k in range(1, digits)]
    guards, bodies = zip(*[column(k, digits) for k in range(digits)], strict=True)
    return (
        f"exists[{keyword}] {', '.join(variables)} where {' & '.join(guards)}: {' & '.join(bodies)}"
    )


def nested(digits, keyword="sum"):
    text = ""
    for k in range(digits):
        guard, body = column(k, digits)
        carry, earlier = (f", c{k} < 2", f" & ({text})") if k else ("", "")
        text = f"exists[{keyword}] a{k}, b{k}{carry} where {guard}: {body}{earlier}"
    return text


def data(digits, batch, scale=1.0):
    """Logits, and the digits of sums that can be reached."""
    columns, carry = [], 0
    for both in torch.randint(10, (digits, 2, batch)).sum(1):
        columns.append((both + carry) % 10)
        carry = (both + carry) // 10
    return scale * torch.randn(batch, 2, digits, 10), torch.stack([*columns, carry], 1)


def rule(text, logits, total):
    digit = ff.atom(logits, "i number k d", logits="d")
    return ff.rule(text, Digit=digit, total=total).under("probability")


def logarithms(logits, total, reduce=torch.logsumexp):
    """Of each sum's probability, or with `torch.amax` of its likeliest reading."""
    logs, numbers = logits.log_softmax(-1), torch.arange(10, device=logits.device)
    carries = numbers[:2]
    made = numbers[:, None, None, None] + numbers[:, None, None] + carries[:, None] - 10 * carries
    carry = logits.new_tensor([[0, -1e9]])
    for k in range(logits.shape[2]):
        terms = logs[:, 0, k, :, None, None] + logs[:, 1, k, None, :, None] + carry[:, None, None]
        fits = made == total[:, k].view(-1, 1, 1, 1, 1)
        carry = reduce(torch.where(fits, terms[..., None], -1e9), (1, 2, 3))
    return carry.gather(1, total[:, -1:])[:, 0]
