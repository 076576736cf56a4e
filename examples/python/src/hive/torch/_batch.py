"""The gradients that the user's backward() leaves on the parameters."""

import torch


class Batch:
    """Tells a gradient from the zeros that only hold its place, which count as none.

    Autograd says which it has added to, since a true gradient may be all zeros too.
    """

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self.parameters = parameters
        self._blanks: dict[torch.Tensor, torch.Tensor] = {}
        self._hooks = [each.register_post_accumulate_grad_hook(self._fill) for each in parameters]

    def _fill(self, parameter: torch.Tensor) -> None:
        self._blanks.pop(parameter, None)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def make_blank(self) -> None:
        """Call it when each gradient is zeros or None."""
        for parameter in self.parameters:
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.zeros_like(parameter)
            self._blanks[parameter] = parameter.grad

    def read(self) -> list[torch.Tensor | None]:
        """Dense, and None where a parameter has no gradient."""
        missing = self._find_missing()
        return [
            None if each.grad is None or each in missing else each.grad.detach().to_dense()
            for each in self.parameters
        ]

    def _find_missing(self) -> set[torch.Tensor]:
        """The user or DistributedDataParallel may have written to a blank without autograd."""
        self._blanks = {each: blank for each, blank in self._blanks.items() if each.grad is blank}
        # All are queued before the first is waited for.
        written = {each: blank.any() for each, blank in self._blanks.items()}
        return {each for each, flag in written.items() if not flag}
