"""Progress on standard error: bars on a terminal, plain lines elsewhere."""

import math
import time

from rich import progress
from rich.console import Console
from rich.text import Text

from app.metrics.report import in_words
from app.sizes import format_size
from app.text_tables import make_table, percent
from app.tracking.events import Evaluated, Evaluating, Event, Preloading, Progress, Saved, Started, Summary, hit_rate

_LINE_SECONDS = 10


class ConsoleSink:
    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(bar_width=None),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[detail]}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._tasks: dict[str, progress.TaskID] = {}
        self._printed: dict[str, float] = {}
        self._samples, self._seconds = 0, 0.0

    def say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)

    def send(self, event: Event) -> None:
        match event:
            case Started():
                self._samples, self._seconds = event.samples, 0.0
                self._printed.clear()
                start = f"from the checkpoint of step {event.step:,}" if event.step else "from the start"
                self.say(f"Training on {len(event.workers)} worker(s), {start}.")
            case Saved():
                self.say(f"Saved step {event.step:,}: {format_size(event.new_bytes)} new, in {event.seconds:.1f} s.")
            case Preloading():
                self._show("Writing rows", event.rows, event.total, "")
            case Progress():
                rate = (event.samples - self._samples) / (event.seconds - self._seconds)
                self._samples, self._seconds = event.samples, event.seconds
                loss = sum(event.losses) / len(event.losses)
                self._show("Training", event.step, event.steps, f"loss {loss:.4f}, {rate:,.0f} samples/s")
            case Evaluating(last=True):
                self._show("Evaluating", event.step, event.steps, "")
            case Evaluated():
                self.say(f"Step {event.step:,}: " + "\n".join(in_words(event.metrics)))
            case Summary():
                self._stop_bars()
                self._summarise(event)

    def close(self, status: str) -> None:
        self._stop_bars()

    def _stop_bars(self) -> None:
        if self._tasks:
            self._bars.stop()
            self._tasks.clear()

    def _show(self, phase: str, done: int, total: int, detail: str) -> None:
        if self._console.is_interactive:
            if phase not in self._tasks:
                self._tasks[phase] = self._bars.add_task(phase, total=total, detail=detail)
                self._bars.start()
            self._bars.update(self._tasks[phase], completed=done, detail=detail)
        elif done == total or time.monotonic() - self._printed.get(phase, -math.inf) >= _LINE_SECONDS:
            self._printed[phase] = time.monotonic()
            self.say(f"{phase} {done:,}/{total:,}" + (f": {detail}" if detail else ""))

    def _summarise(self, summary: Summary) -> None:
        table = make_table(["table"], ["rows", "hit rate", "SSD read", "SSD written"])
        for name, counts in summary.tables.items():
            sizes = format_size(counts["ssd_read_bytes"]), format_size(counts["ssd_write_bytes"])
            table.add_row(Text(name), f"{counts['rows']:,}", percent(hit_rate(counts)), *sizes)
        self._console.print(table)
        self.say(
            f"Trained {summary.steps:,} steps on {summary.samples:,} samples, "
            f"at {summary.samples_per_second:,.0f} samples/s."
        )
        if summary.stopped_at > summary.steps:
            self.say(f"That is the best checkpoint. Training went on to step {summary.stopped_at:,}.")
        if summary.eval is not None:
            self.say("Eval " + "\n".join(in_words(summary.eval)))
