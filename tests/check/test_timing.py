"""The matmul rate that sweeps are held against. The clock is a stand-in, so nothing here depends on speed."""

import pytest

from jax_headgate._check import timing


@pytest.mark.parametrize("faster_result", ["float32", "bfloat16"])
def test_the_rate_in_bfloat16_is_that_of_the_faster_result_type(monkeypatch, faster_result):
    def stand_in_clock(*calls, seconds):
        assert all(operand.dtype == "bfloat16" for call in calls for operand in call.args)
        return [0.5 if call().dtype == faster_result else 2.0 for call in calls]

    monkeypatch.setattr(timing, "back_to_back", stand_in_clock)
    monkeypatch.setattr(timing, "_CPU_PRODUCTS", [(2, 3, 5)])
    monkeypatch.setattr(timing, "_ACCELERATOR_PRODUCTS", [(2, 3, 5)])
    assert timing.matmul_rate("bfloat16") == 2 * (2 * 3 * 5) / 0.5
