import re
import subprocess
import sys


def plait(*arguments):
    command = [sys.executable, "-m", "plait", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_one_epoch_beats_the_baseline_and_is_batched():
    result = plait("demo", "--epochs", "1")
    assert result.returncode == 0, result.stderr

    def figure(pattern):
        return float(re.search(pattern, result.stdout)[1].replace(",", ""))

    assert figure(r"Accuracy +([\d.]+)%") > figure(r"Baseline +([\d.]+)%")
    assert figure(r"([\d,]+) trees a second") > 0
    assert figure(r"([\d,]+) nodes") > 10 * figure(r"([\d,]+) kernel calls")


def test_a_bad_option_gets_a_message():
    result = plait("demo", "--epochs", "0")
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
