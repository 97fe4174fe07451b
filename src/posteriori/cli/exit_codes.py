"""The exit statuses of the `posteriori` command."""

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_USAGE = 2  # also what `argparse` exits with
EXIT_INTERRUPTED = 130  # 128 + SIGINT, as a shell reports that signal
EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE
