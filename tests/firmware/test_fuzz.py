"""Short runs of the frame fuzzers; scripts/acceptance/fuzz_frames.py runs them for longer."""

import pytest

from support import fuzzing
from support.boards import requires_compiler
from support.emulators import run_command

pytestmark = requires_compiler


def test_board_ignores_corrupted_frames_and_survives_malformed_messages(tmp_path):
    (tmp_path / "empty.c").write_text("int main(void) { return 0; }")
    try:
        run_command("cc", "-fsanitize=address,undefined", tmp_path / "empty.c", "-o", tmp_path / "empty")
    except AssertionError:
        pytest.skip("needs the compiler's sanitizer libraries")
    assert min(fuzzing.fuzz_board(fuzzing.build_fuzz_target(tmp_path), 50_000)) > 10_000


def test_host_ignores_corrupted_frames_and_survives_malformed_messages():
    fuzzing.fuzz_host(20_000)
