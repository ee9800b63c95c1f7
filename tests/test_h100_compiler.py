from benchmarks.h100_compiler import list_kernels

HLO_TEXT = """
%sum_of_slice (x: bf16[100,8]) -> f32[8] {
  %x = bf16[100,8]{1,0} parameter(0)
  %rows = bf16[10,8]{1,0} slice(%x), slice={[0:10], [0:8]}
  ROOT %sum = f32[8]{0} reduce(%rows), dimensions={0}
}

%loop_body (y: f32[8]) -> f32[8] {
  %y = f32[8]{0} parameter(0)
  ROOT %negated = f32[8]{0} negate(%y)
}

ENTRY %main (a: bf16[100,8]) -> f32[8] {
  %a = bf16[100,8]{1,0} parameter(0)
  %gemm = (bf16[8,8]{1,0}, s8[4096]{0}) custom-call(%a, %a), custom_call_target="__cublas$gemm"
  %fusion = f32[8]{0} fusion(%a), kind=kInput, calls=%sum_of_slice
  ROOT %loop = f32[8]{0} while(%fusion), body=%loop_body, config={"known_trip_count":{"n":"2"}}
}
"""


def test_traffic_counts_slices_and_loop_iterations_but_no_workspace():
    assert [(x.category, x.traffic_bytes) for x in list_kernels(HLO_TEXT)] == [
        ("matmul", 2 * 1600 + 128),
        ("reduce", 160 + 32),
        ("elementwise", 64),
        ("elementwise", 64),
    ]
