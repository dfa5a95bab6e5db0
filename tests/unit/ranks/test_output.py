from rankwise.ranks.output import LinePrefixer


def test_live_output_never_waits_for_a_newline(capsys):
    show = LinePrefixer()
    for data in (b"10%\r20%\r\xc3", b"\xa9\n", b"x" * 100_000):
        show(1, "stdout", data)
    assert capsys.readouterr().out == f"[rank 1] 10%\r[rank 1] 20%\r[rank 1] é\n[rank 1] {'x' * 100_000}\n"
