"""Chains of row operations in plain PyTorch, run as one GPU kernel with eager PyTorch's numbers."""

from . import nn
from .graph.errors import UnsupportedError
from .ops.activations import bias_gelu, geglu, squared_relu, swiglu
from .ops.attention import qk_norm_rope, qk_norm_rope_cache, write_cache
from .ops.formats import FP8_BLOCK, MXFP8, NVFP4, BlockFormat
from .ops.losses import linear_cross_entropy, linear_log_probs
from .ops.modulation import ada_layer_norm, ada_rms_norm, add_ada_layer_norm, add_ada_rms_norm
from .ops.norms import gated_rms_norm, group_norm, l2_norm, layer_norm, rms_norm
from .ops.quantization import Quantized, quantize
from .ops.residuals import add_layer_norm, add_residual, add_rms_norm, sandwich_rms_norm
from .ops.rope import rope, rope_3d, rope_tables
from .patching.patch import patch, report, unpatch
from .patching.report import Report
from .runtime.fuse import fuse
from .runtime.modes import unfused
from .tools.explain import Explanation, explain
from .tools.prewarm import prewarm
from .tools.profile import Profile, profile
from .tools.verify import Verification, verify

__version__ = "0.1.0"

__all__ = [
    "FP8_BLOCK",
    "MXFP8",
    "NVFP4",
    "BlockFormat",
    "Explanation",
    "Profile",
    "Quantized",
    "Report",
    "UnsupportedError",
    "Verification",
    "ada_layer_norm",
    "ada_rms_norm",
    "add_ada_layer_norm",
    "add_ada_rms_norm",
    "add_layer_norm",
    "add_residual",
    "add_rms_norm",
    "bias_gelu",
    "explain",
    "fuse",
    "gated_rms_norm",
    "geglu",
    "group_norm",
    "l2_norm",
    "layer_norm",
    "linear_cross_entropy",
    "linear_log_probs",
    "nn",
    "patch",
    "prewarm",
    "profile",
    "qk_norm_rope",
    "qk_norm_rope_cache",
    "quantize",
    "report",
    "rms_norm",
    "rope",
    "rope_3d",
    "rope_tables",
    "sandwich_rms_norm",
    "squared_relu",
    "swiglu",
    "unfused",
    "unpatch",
    "verify",
    "write_cache",
]
