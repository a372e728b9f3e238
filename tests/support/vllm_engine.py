"""Importing this starts as much of vLLM as its layers need, in a process that has entered it.

Without a GPU, vLLM is told that the CPU is an H100, and its kernels run in Triton's interpreter.
"""

import functools
import importlib
import importlib.metadata
import inspect
import os
import sys
import types

import engines
import torch
import triton_cpu

ON_GPU = torch.cuda.device_count() > 0
DEVICE = torch.device("cuda", torch.cuda.device_count() - 1) if ON_GPU else torch.device("cpu")
RELEASE = f"vllm-{importlib.metadata.version('vllm')}"
#: They take long to import, or need packages that are not here.
UNNEEDED = (
    "v1.request",
    "multimodal",
    "vllm_flash_attn",
    "model_executor.model_loader",
    "model_executor.layers.attention",
    "model_executor.layers.fused_moe",
    "model_executor.layers.quantization.auto_awq",
    "model_executor.layers.quantization.auto_gptq",
    "model_executor.layers.quantization.inc",
    "model_executor.layers.quantization.utils.w8a8_utils",
    "model_executor.layers.mamba.mamba_mixer2",
)


def start():
    """Sets the platform up, and has vLLM load its plug-ins as a worker does."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    if not ON_GPU:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or vLLM would disable Triton.
        triton_cpu.interpret()
        bend_the_interpreter()
    engines.do_without(*(f"vllm.{module}" for module in UNNEEDED))
    if not (ON_GPU and has_compiled_ops()):
        sys.modules["vllm._C_stable_libtorch"] = types.ModuleType("_C_stable_libtorch")
    for model in ("kimi_k3", "qwen3_5"):  # Their kernels are wanted, without the whole models.
        package = sys.modules[f"vllm.models.{model}"] = types.ModuleType(f"vllm.models.{model}")
        package.__path__ = [str(engines.HOME / RELEASE / "vllm/models" / model)]
    if not ON_GPU:
        pretend_to_be_an_h100()

    from vllm.plugins import load_general_plugins

    load_general_plugins()


def has_compiled_ops():
    """Without them, vLLM takes its Triton kernels for GDN's verify and for the conv of prompts."""
    try:
        importlib.import_module("vllm._C_stable_libtorch")
    except ImportError as error:
        print(f"vLLM's compiled ops do not load: {error}", file=sys.stderr)
        return False
    return True


def pretend_to_be_an_h100():
    import vllm.platforms
    from vllm.platforms.cuda import DeviceCapability, NonNvmlCudaPlatform

    class Pretence(NonNvmlCudaPlatform):
        device_type, dispatch_key = "cpu", "CPU"
        get_device_capability = staticmethod(lambda device_id=0: DeviceCapability(9, 0))
        get_device_name = staticmethod(lambda device_id=0: "Triton's interpreter")
        current_device = staticmethod(lambda: DEVICE)
        num_compute_units = staticmethod(lambda device_id=0: 132)
        is_arch_support_pdl = is_pin_memory_available = staticmethod(lambda: False)

    vllm.platforms._current_platform = Pretence()
    # Some kernels assert this or `is_cuda`, which torch itself reads.
    torch.Tensor.is_xpu = property(lambda _: True)


def bend_the_interpreter():
    """Habits of vLLM's kernels that Triton's compiler allows, and its interpreter does not."""
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    class Counter(int):
        def to(self, dtype):
            return self

    run, load = InterpretedFunction.run, InterpreterBuilder.create_masked_load

    @functools.cache
    def allow_casts_of_counters(kernel):
        if "i_t.to(" in inspect.getsource(kernel):
            kernel.__globals__["range"] = lambda *bounds: map(Counter, range(*bounds))

    def lenient(self, *args, grid, **kwargs):
        allow_casts_of_counters(self.fn)
        # The conv's grid function writes to the arguments that it is shown.
        sized = (lambda arguments: grid(dict(arguments))) if callable(grid) else grid
        return run(self, *args, grid=sized, **kwargs)

    def masked_load(self, pointers, mask, *rest):
        mask.data = mask.data.astype(bool)  # A scalar comparison is broadcast as integers.
        return load(self, pointers, mask, *rest)

    InterpretedFunction.run, InterpreterBuilder.create_masked_load = lenient, masked_load


start()
