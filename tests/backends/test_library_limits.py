"""What other libraries lack on hardware that the tests do not have. Their modules are stand-ins, so no kernel runs."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from sp_attn import UnsupportedError
from sp_attn.backends import ascend, cudnn, fa4, hopper, select, trtllm
from sp_attn.backends.base import Feature, KernelParams
from sp_attn.integrations.diffusers import default_backend
from sp_attn.plan.geometry.blocks import Block
from tests.backends.signatures import stand_ins

REPEATABLE = Feature.BACKWARD | Feature.DETERMINISTIC_BACKWARD


def install_only(monkeypatch, *labels):
    """These builds count as installed, and the others do not exist."""
    builds = [replace(b, probe=lambda declared: declared) for b in select.ALL_BACKENDS if b.label in labels]
    monkeypatch.setattr(select, "ALL_BACKENDS", builds)


def backward_backend(name, arch, dims=(128, 128), features=Feature.BACKWARD, **more):
    needs = select.Needs("cuda", arch, torch.bfloat16, *dims, features, **more)
    return select.select.__wrapped__(name, needs).backward.backend.name


@pytest.mark.parametrize(("arch", "dim", "expected"), [(80, 128, "triton"), (90, 128, "fa3"), (90, 256, "triton")])
def test_fa3_repeats_only_on_hopper_and_up_to_head_dim_192(monkeypatch, arch, dim, expected):
    install_only(monkeypatch, "FlashAttention-3", "Triton")
    assert backward_backend("auto", arch, (dim, dim), REPEATABLE) == expected
    assert backward_backend("auto", arch, (dim, dim)) == "fa3"


@pytest.mark.parametrize("arch", [86, 89, 120])
def test_pytorchs_flash_backward_lacks_some_head_dims_on_small_gpus(monkeypatch, arch):
    install_only(monkeypatch, "PyTorch flash (CUDA)", "Triton")
    chosen = [backward_backend("auto", arch, (dim, dim)) for dim in (192, 200, 224, 232)]
    assert chosen == ["torch", "triton", "triton", "torch"]
    assert backward_backend("torch", 80, (200, 200)) == "torch"
    with pytest.raises(UnsupportedError, match=r"(?s)no backward at head dim 200.*would work: .*'triton'"):
        backward_backend("torch", arch, (200, 200))


def test_fa4_on_hopper_has_no_grouped_backward_at_unequal_head_dims(monkeypatch):
    install_only(monkeypatch, "FlashAttention-4", "Triton")
    assert backward_backend("auto", 90, (192, 128)) == "fa4"
    assert backward_backend("auto", 100, (192, 128), grouped_heads=True) == "fa4"
    assert backward_backend("auto", 90, (192, 128), grouped_heads=True) == "triton"


def test_our_hopper_kernel_leaves_a_cache_to_flash_attention(monkeypatch):
    install_only(monkeypatch, "CUDA C++", "FlashAttention-2")
    needs = select.Needs("cuda", 90, torch.bfloat16, 128, 128, Feature.NONE, shapes_repeat=False)
    chosen = (select.select.__wrapped__("auto", needs._replace(has_cache=cached)) for cached in (False, True))
    assert [selection.forward.backend.name for selection in chosen] == ["hopper", "fa2"]


def test_the_preview_inside_fa2_is_not_fa4(monkeypatch):
    stand_ins.install(monkeypatch, "flash-attn==2.8.3.post2", "flash_attn.cute.interface")
    assert select.installed(fa4.BACKENDS[0]).startswith("is not available")


@pytest.mark.parametrize(("arch", "expected"), [(80, "torch"), (90, "cudnn"), (100, "cudnn"), (120, "torch")])
def test_cudnn_goes_first_where_pytorch_puts_it_first(monkeypatch, arch, expected):
    install_only(monkeypatch, "cuDNN", "PyTorch flash (CUDA)")
    assert backward_backend("auto", arch) == expected


def with_cuda_versions(monkeypatch, pytorch, compiler, driver):
    versions = SimpleNamespace(compiler_version=lambda: compiler, driver_version=lambda: driver)
    monkeypatch.setitem(sys.modules, "sp_attn.support.cuda_driver", versions)
    monkeypatch.setattr(torch.version, "cuda", pytorch)
    return select.installed(hopper.BACKENDS[0])


def test_the_hopper_kernels_are_not_for_an_amd_gpu_of_capability_9(monkeypatch):
    assert with_cuda_versions(monkeypatch, None, (13, 0), (13, 0)).startswith("is not available")


def test_the_hopper_kernels_need_a_compiler_that_suits_the_driver(monkeypatch):
    assert "install cuda-bindings 12" in with_cuda_versions(monkeypatch, "12.8", (13, 0), (12, 8))
    assert "NVRTC 12.4 is too old" in with_cuda_versions(monkeypatch, "12.4", (12, 4), (12, 8))
    assert Feature.BACKWARD in with_cuda_versions(monkeypatch, "13.0", (13, 5), (13, 0)).features


def test_a_cudnn_that_pytorch_distrusts_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91002)
    assert "(9.15.1) or later is needed" in select.installed(cudnn.BACKENDS[0])
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91501)
    assert select.installed(cudnn.BACKENDS[0]) == cudnn.BACKENDS[0].capabilities


@pytest.mark.parametrize("suffix", ["", "_950"])
def test_ascends_lse_is_read_as_the_chip_returns_it(monkeypatch, suffix):
    lse = torch.arange(16.0).view(1, 4, 4)  # as many rows as heads, so the shape cannot tell

    def flash_attn_func(q, *_, **__):
        return q, lse.mT if suffix else lse

    name = flash_attn_func.__module__ = f"flash_attn_npu_3.flash_attn_npu_interface{suffix}"
    for module in ("flash_attn_npu_3", name):
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(flash_attn_func=flash_attn_func, __name__=module))
    x = torch.zeros(1, 4, 4, 64, dtype=torch.bfloat16)
    kernel = ascend.BACKENDS[0].kernel((Block(0, 4, 0, 4),), KernelParams(x.device, x.dtype, 1, 4, 4, 64, 64, 1.0))
    assert torch.equal(kernel.forward(x, x, x, None)[1], lse)


@pytest.fixture
def kernel_folder(monkeypatch, tmp_path):
    """FlashInfer is installed, and keeps TRT-LLM-gen's kernels in this folder."""
    stand_ins.install(monkeypatch, "flashinfer-python==0.7.8")
    paths = SimpleNamespace(TRTLLM_GEN_FMHA="fmha/")
    monkeypatch.setitem(sys.modules, "flashinfer.artifacts", SimpleNamespace(ArtifactPath=paths))
    monkeypatch.setitem(sys.modules, "flashinfer.jit.env", SimpleNamespace(FLASHINFER_CUBIN_DIR=tmp_path))
    monkeypatch.setattr(trtllm, "_kernels_are_downloaded", trtllm._kernels_are_downloaded.__wrapped__)
    (tmp_path / "fmha").mkdir()
    return tmp_path / "fmha"


def test_trtllm_on_blackwell_needs_all_its_kernels_on_disk(kernel_folder):
    blackwell = trtllm.BACKENDS[1]
    for name, text in (("checksums.txt", "01 a.cubin\n02 b.cubin\n"), ("a.cubin", ""), ("b.cubin", "")):
        assert "flashinfer download-kernels" in select.installed(blackwell)
        (kernel_folder / name).write_text(text)
    assert select.installed(blackwell) == blackwell.capabilities


def test_a_pipeline_on_blackwell_does_without_kernels_that_are_not_on_disk(kernel_folder, monkeypatch):
    blackwell = trtllm.BACKENDS[1]
    on_the_cpu = replace(blackwell, capabilities=replace(blackwell.capabilities, devices=("cpu",)))
    monkeypatch.setattr(select, "ALL_BACKENDS", [on_the_cpu])
    monkeypatch.setattr(default_backend, "_is_blackwell", lambda device: True)
    model = SimpleNamespace(config=SimpleNamespace(attention_head_dim=128), dtype=torch.bfloat16)
    with torch.no_grad(), pytest.warns(UserWarning, match="flashinfer download-kernels"):
        assert default_backend.mask_free_backend(model, torch.device("cpu"), None) == "auto"
