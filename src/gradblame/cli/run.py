"""`gradblame run`: start the program under the watch, and report what it finds.

Whatever the program need not wait for is imported once it has started.
"""

import argparse
import atexit
import gc
import signal
import sys
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from gradblame.cli.options import add_program, add_watch_options, settings_from
from gradblame.cli.outputs import report_files
from gradblame.launch.child import exit_like, supervise
from gradblame.launch.inbox import Inbox
from gradblame.launch.program import Program
from gradblame.wording import Catalogue
from gradblame.wording.language import add_language_option, catalogue_for, choose_language

if TYPE_CHECKING:
    from gradblame.cli.reporting import Reporting


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "gradblame run [options] PROGRAM [args...]"
    parser.add_argument("--json", metavar="FILE", help="also store the report as JSON")
    parser.add_argument("--html", metavar="FILE", help="also write the report as one offline page")
    add_language_option(parser)
    parser.add_argument("--strict", action="store_true", help="exit with 1 on an error or a warning, for CI")
    parser.add_argument(
        "--break",
        action="store_true",
        dest="stops",
        help="then run again, and open your debugger just before the line at fault",
    )
    add_watch_options(parser)
    add_program(parser)


def execute(options: argparse.Namespace) -> int:
    atexit.register(gc.freeze)  # Collecting garbage on the way out would only delay the prompt.
    program = Program.parse(options.program, options.lang)
    settings = settings_from(options)
    if options.stops:
        from gradblame.cli import second_run
        from gradblame.stopping import PLUGIN

        settings = replace(settings, plugins=(*settings.plugins, PLUGIN))
    files = report_files(options.json, options.html, program.words)
    catalogue = catalogue_for(sys.stderr, options.lang)

    @cache
    def reporting() -> "Reporting":
        from gradblame.cli.reporting import Reporting

        return Reporting(program, inbox, files, Catalogue(choose_language(options.lang)), catalogue)

    with Inbox() as inbox:
        status = supervise(program.argv, inbox.environment(settings), lambda: reporting().update())
        report = reporting().read()
        stop = second_run.chosen_stop(inbox, report) if options.stops else None

    reporting().finish(report, failed=status != 0)
    # Ctrl-C ends a long first run early. Any other signal means that we should end too.
    if options.stops and (status >= 0 or status == -signal.SIGINT):
        second = second_run.run_again(program, settings, stop, report, catalogue)
        status = status if second is None else second
    if status == 0 and settings.strict and any(finding.severity != "note" for finding in report.findings):
        return 1
    return exit_like(status)
