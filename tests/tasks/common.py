import numpy as np
import torch


def loss_of(task, outputs, encoded):
    """The mean over these patients, in a batch with padding that must not count."""
    padded = (torch.cat([it, it[:3].flip(0)]) for it in (torch.as_tensor(outputs), torch.as_tensor(encoded).double()))
    return task.batch_loss(*padded, (torch.arange(len(outputs) + 3) < len(outputs)).double() / len(outputs))


def assert_constant_is_best(task, encoded):
    constant = torch.tensor(task.constant(encoded), requires_grad=True)
    loss_of(task, constant.expand(len(encoded), -1), encoded).backward()
    assert constant.grad.abs().max() < 1e-5


def decoded(task, targets, outputs):
    """As if everyone had both trained and validated."""
    everyone = np.arange(len(targets))
    calibration = task.finish(task.calibrate(targets), targets, outputs, train=everyone, validation=everyone)
    return task.decode(outputs, calibration)


def metrics_of(task, targets, columns):
    return {name: it[0] for name, it in task.metrics(np.ones((1, len(targets))), targets, columns).items()}
