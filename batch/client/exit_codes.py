"""The exit codes of the commands."""

SUCCESS, FAULT, REFUSED, SOME_FAILED, INTERRUPTED = 0, 1, 2, 3, 130
