"""The compile check's readings of a schedule, on lines cut down from real programs."""

from scripts.compilation import hlo

KERNEL = '  %k = f32[4] custom-call(%q), metadata={op_name="specjax_attention"}'
START = "  %a.1 = ((bf16[9,8]{1,0:S(5)}), bf16[1,8]{1,0}) dynamic-slice-start(%history, %index)"
DONE = "  %b = bf16[1,8]{1,0} dynamic-slice-done(%a.1)"


def test_only_a_kernel_inside_a_transfer_from_the_host_is_overlapped():
    def overlapped(*lines):
        return hlo.count_overlapped_kernels("\n".join(lines))

    assert overlapped(KERNEL, START, KERNEL, DONE, KERNEL) == 1
    assert overlapped(START, DONE, KERNEL) == overlapped(START.replace(":S(5)", ""), KERNEL, DONE) == 0


def test_a_kernel_reads_the_host_if_one_of_its_operands_lies_there():
    pool = "  %q = bf16[72,8]{1,0:S(5)} bitcast(%history)"
    assert hlo.count_reading_host(f"{pool}\n{KERNEL}", "attention") == 1
    for other in (pool.replace(":S(5)", ""), pool.replace("%q", "%q.1")):
        assert hlo.count_reading_host(f"{other}\n{KERNEL}", "attention") == 0
    fetch, write = (START.replace("%a.1", f"%dynamic-{each}-start.1") for each in ("slice", "update-slice"))
    assert (hlo.count_fetches(fetch), hlo.count_fetches(write)) == (1, 0)


def test_an_operation_on_the_host_is_known_by_its_mark():
    line = '  %m = f32[64]{0:S(5)} fusion(%x.1), kind=kLoop, frontend_attributes={_xla_compute_type="host"}'
    assert hlo.computes_on_host(line) and not hlo.computes_on_host(START)


def test_a_copy_is_known_by_its_size():
    line = "  %c = bf16[16,8,128]{2,1,0} copy(%pool)"
    assert hlo.copies_any(line, [16 * 8 * 128])
    assert not hlo.copies_any(line, [8 * 128])


def test_a_sort_of_floats_is_known_by_its_length():
    compiled = "  %s = (f32[8,4096]{1,0}, s32[8,4096]{1,0}) sort(%scores, %iota), dimensions={1}"
    lowered = "  %v, %i = chlo.top_k(%2, k = 30) : tensor<4x300xf32> -> (tensor<4x30xf32>, tensor<4x30xi32>)"
    pages = "  %p = s32[4,77]{1,0} sort(%pages), dimensions={1}"
    assert hlo.sorted_lengths("\n".join([compiled, KERNEL, lowered, pages])) == {4096, 300, 30}


def test_joined_matrices_of_a_pools_size_are_no_copy_of_it():
    line = "%reshape.1 = bf16[16,4,8]{{2,1,0}} reshape(%{}.2)"
    assert hlo.copies_any(line.format("param"), [512])
    assert not hlo.copies_any(line.format("concatenate"), [512])
