"""Running `ckpt` commands in this process."""

import contextlib
import io
import json
import sys

from ckpt.cli.main import main


def run(command, *more):
    """The status, and what went to standard output and to standard error."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            sys.exit(main([*command.split(), *map(str, more)]))
        except SystemExit as stop:
            return stop.code, out.getvalue(), err.getvalue()


def output_of(command, *more):
    status, out, err = run(command, *more, "--json")
    assert (status, err) == (0, "")
    return json.loads(out)


def estimate(flags, *more):
    """The reports by policy."""
    return {report["policy"]: report for report in output_of("estimate", *flags.split(), *more)["reports"]}


def codes(report):
    return [finding["code"] for finding in report["findings"]]


def assert_refused(message, command, *more):
    status, out, err = run(command, *more)
    assert (status, out, err.count("\n")) == (2, "", 1), err
    assert message in err


def config_file(folder, **fields):
    small = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
    (file := folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 100} | small | fields))
    return file
