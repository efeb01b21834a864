import torch


def compute_directional_derivatives(compute_loss, tensor):
    """Return the derivative along the gradient in ``tensor``, by autograd and by differences."""

    def compute_seeded_loss():
        torch.manual_seed(1)
        return compute_loss()

    tensor.requires_grad_()
    (gradient,) = torch.autograd.grad(compute_seeded_loss(), tensor)
    with torch.no_grad():
        step = 1e-5 * tensor.norm()
        tensor += step * gradient / gradient.norm()
        upper_loss = compute_seeded_loss()
        tensor -= 2 * step * gradient / gradient.norm()
        return float(gradient.norm()), float((upper_loss - compute_seeded_loss()) / (2 * step))
