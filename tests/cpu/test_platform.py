import pytest
import torch

from verl_ext.cpu.platform import CpuPlatform, has_bfloat16


@pytest.mark.parametrize(("avx", "amx"), [(False, False), (True, False), (False, True)])
def test_bfloat16_needs_instructions_for_it(monkeypatch, avx, amx):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: avx)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    assert has_bfloat16() == (avx or amx)


def test_verl_never_detects_the_platform_by_itself():
    assert not CpuPlatform().is_platform_available(use_smi_check=True)
