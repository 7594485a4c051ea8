import torch

from emberline.model.spec.quantisation import BITS
from emberline.model.torch.quantised import Quantised

KINDS = list(BITS)
FP8_NANS = (0x7F, 0xFF)


def random_matrix(kind, outputs, inputs, group=32, scales=torch.float16, zeros=False, order=False):
    """Its weights are about 1 at most, and its scales have either sign."""
    codes = torch.randint(2 ** BITS[kind], (outputs, inputs), dtype=torch.uint8)
    if kind == "fp8":
        codes[torch.isin(codes, torch.tensor(FP8_NANS))] = 0
    groups, largest = (outputs, -(-inputs // group)), {"int8": 128, "int4": 8, "fp8": 448, "fp4": 6}[kind]
    return Quantised.pack(
        kind,
        codes,
        ((torch.rand(groups) * 2 - 1) / largest).to(scales),
        group,
        torch.randint(2 ** BITS[kind], groups, dtype=torch.uint8) if zeros else None,
        torch.randperm(inputs, dtype=torch.int32) if order else None,
    )
