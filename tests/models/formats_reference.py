"""Records what other tools decode the tests' tensors to.

    PYTHONPATH=tests python -m models.formats_reference

It needs torch, transformers, compressed-tensors and auto-round, and not exo.
"""

from pathlib import Path

import numpy as np

from support.quantizers import FORMATS

RECORDED = Path(__file__).with_name("formats.npz")
#: Whole blocks, since transformers takes no partial one. `KEPT` has rows of each.
MATRIX = np.random.default_rng(0).standard_normal((96, 128)).astype(np.float32) / 16
KEPT = np.s_[::13, ::3]
#: mlx-lm reads AWQ in the tests themselves. ModelOpt's NVFP4 differs from that of
#: compressed-tensors in its names, and in that its global scale multiplies.
NAMES = [name for name in FORMATS if name != "awq"]


def decode(name):
    import torch
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    types = {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}
    types |= {"I8": torch.int8, "I32": torch.int32}
    tensors = {}
    for part, (dtype, array) in FORMATS[name].quantize(MATRIX)[0].items():
        tensor = torch.from_numpy(np.array(array, order="C"))
        tensors[part] = tensor.view(types[dtype]) if dtype in types else tensor

    if "qweight" in tensors:
        keys = FORMATS[name].keys
        module = qlinear_torch if keys["checkpoint_format"] == "gptq_v2" else qlinear_torch_zp
        layer = module.QuantLinear(keys["bits"], keys["group_size"], *MATRIX.shape[::-1], False)
        layer.qweight, layer.qzeros = tensors["qweight"], tensors["qzeros"]
        layer.scales = tensors["scales"].float()
        return layer(torch.eye(MATRIX.shape[1])).T
    if name.startswith("nvfp4"):
        codes = tensors.get("weight_packed", tensors.get("weight"))
        divisor = tensors.get("weight_global_scale") or 1 / tensors["weight_scale_2"]
        values = unpack_fp4_from_uint8(codes, *MATRIX.shape, dtype=torch.float32)
        args = QuantizationArgs(num_bits=4, type="float", strategy="tensor_group", group_size=16)
        return dequantize(values, tensors["weight_scale"].float(), args=args, global_scale=divisor)
    if "weight_scale" in tensors:
        args = QuantizationArgs(num_bits=8, type="float", strategy=name.removeprefix("fp8 "))
        return dequantize(tensors["weight"], tensors["weight_scale"], args=args)
    codes, scales = tensors.values()
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


if __name__ == "__main__":
    np.savez_compressed(RECORDED, **{name: decode(name).numpy()[KEPT] for name in NAMES})
