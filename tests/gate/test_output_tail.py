"""The output that an outcome shows."""

from batten_invoke.gate.output_tail import MAX_LINES, format_excerpt, format_output_tail

TABLE = "".join(f"row {index}\n" for index in range(100))


def test_the_text_is_what_a_terminal_would_show_with_relative_paths():
    output = (
        "\x1b[1;31merror\x1b[0m in \x1b]8;;file:///x\x1b\\/copy/src/a.py\x1b]8;;\x1b\\\r\n"
        "\n 10%\r\x1b[2K100%\x07\x1b(B\n\tindented\n"
    )

    tail = format_output_tail(output, "/copy", find_error=False)
    assert tail == "error in src/a.py\n100%\n\tindented"


def test_the_tail_has_the_last_lines_and_truncates_long_ones():
    rows = TABLE.splitlines()

    assert format_output_tail(TABLE, "/copy", find_error=True).splitlines() == rows[-MAX_LINES:]
    assert len(format_output_tail("x" * 10_000, "/copy", find_error=True)) < 500


def test_a_long_report_after_the_last_error_is_skipped():
    output = f"{TABLE}ValueError: the cause\n{TABLE}"

    assert "the cause" in format_output_tail(output, "/copy", find_error=True)
    assert format_output_tail(output, "/copy", find_error=False).endswith("row 99")


def test_an_excerpt_is_short_and_has_no_control_characters():
    output = "\x1b[31mfirst\x1b[0m\x07\n" + "middle\n" * 500 + "last" * 500
    lines = format_excerpt(dict.fromkeys("abcde", output)).splitlines()
    assert len(lines) <= 30 and max(map(len, lines)) <= 250
    assert lines[:2] == ["a", r"  first\x07"] and lines[-1].startswith("  last")
