"""Our product in place of torch's, inside transformers' modules."""

import torch

from emberline.model.cpu import as_array, kernels


class NativeLinear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = input.reshape(-1, self.in_features)
        output = torch.empty(len(rows), self.out_features)
        weights = as_array(self.weight), as_array(self.bias)
        kernels().multiply(torch.get_num_threads(), weights, as_array(rows), as_array(output))
        return output.view(*input.shape[:-1], self.out_features)


def use_native_products(*roots: torch.nn.Module) -> None:
    for module in (module for root in roots for module in root.modules()):
        if type(module) is torch.nn.Linear:
            module.__class__ = NativeLinear
            module.weight = torch.nn.Parameter(_narrowest(module.weight.data), requires_grad=False)


def _narrowest(weight: torch.Tensor) -> torch.Tensor:
    """Back to the 16 bits that it was stored in, if that loses nothing."""
    narrowed = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((each for each in narrowed if torch.equal(each.float(), weight)), weight)
