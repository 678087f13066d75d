"""DPO, GRPO and distillation as plain functions. On a GPU, none of them ever holds its logits whole.

python examples/losses.py
"""

import torch
import torch.nn.functional as F

import fusechain as fc


@fc.fuse
def dpo(x, weight, tokens, mask, reference, beta=0.1):
    """The first half of the batch is chosen, and the second rejected. `reference` has the frozen model's log-probs."""
    gains = ((fc.linear_log_probs(x, weight, tokens) - reference) * mask).sum(1)
    chosen, rejected = gains.chunk(2)
    return -F.logsigmoid(beta * (chosen - rejected)).mean()


@fc.fuse
def grpo(x, weight, tokens, mask, old, advantages, clip=0.2):
    """`old` has the log-probs with which the tokens were drawn, and `advantages` one number for each sequence."""
    ratio, advantage = (fc.linear_log_probs(x, weight, tokens) - old).exp(), advantages[:, None]
    gains = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    return -((gains * mask).sum(1) / mask.sum(1)).mean()


@fc.fuse
def distillation(x, weight, teacher_x, teacher_weight, temperature=2.0):
    student = (F.linear(x, weight).float() / temperature).log_softmax(-1)
    teacher = (F.linear(teacher_x, teacher_weight).float() / temperature).log_softmax(-1)
    return F.kl_div(student, teacher, reduction="none", log_target=True).sum(-1).mean() * temperature**2


def main(batch=4, length=128, width=256, vocabulary=32_000):
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        x, teacher_x = torch.randn(2, batch, length, width)
        weight, teacher_weight = torch.randn(2, vocabulary, width) / width**0.5
        tokens, mask = torch.randint(vocabulary, (batch, length)), torch.rand(batch, length) < 0.9
        earlier = fc.linear_log_probs(x + torch.randn_like(x) / 4, weight, tokens)
        advantages = torch.randn(batch)
    x, weight = x.requires_grad_(), weight.requires_grad_()

    for loss, others in [
        (dpo, (tokens, mask, earlier)),
        (grpo, (tokens, mask, earlier, advantages)),
        (distillation, (teacher_x, teacher_weight)),
    ]:
        value = loss(x, weight, *others)
        with fc.unfused():
            expected = loss(x, weight, *others)
        ours, theirs = ([y, *torch.autograd.grad(y, (x, weight))] for y in (value, expected))
        error = max(((a - b).norm() / b.norm()).item() for a, b in zip(ours, theirs))
        print(f"{loss.__name__}: {value.item():.4f}; with its gradients, it is within {error:.0e} of eager PyTorch's")
        assert error < 1e-4


if __name__ == "__main__":
    main()
