import io
import time

from rich.console import Console

from app.tracking.console import ConsoleSink
from app.tracking.events import Preloading, Progress, Summary


def shown(terminal):
    output = io.StringIO()
    sink = ConsoleSink(Console(file=output, force_terminal=terminal, force_interactive=terminal, _environ={}))
    sink.send(Preloading(50, 50))
    for step in range(1, 5):
        sink.send(Progress(step, 4, 100 * step, 0.5 * step, [0.25], [], {}))
    counts = {"rows": 1234, "cache_hits": 3, "cache_misses": 1, "ssd_read_bytes": 2048, "ssd_write_bytes": 0}
    sink.send(Summary(4, 400, 0.25, 200, None, 0, [1], {"[/bold]": counts}))
    sink.close("FINISHED")
    return output.getvalue()


def test_a_log_gets_plain_lines():
    text = shown(terminal=False)
    assert "Writing rows 50/50\n" in text
    assert "Training 4/4: loss 0.2500, 200 samples/s\n" in text
    assert text.splitlines()[-2].split() == ["[/bold]", "1,234", "75.0%", "2KiB", "0B"]
    assert "\x1b" not in text


def test_a_terminal_gets_bars():
    assert "━━━" in shown(terminal=True)


def test_a_day_s_log_is_short_and_says_how_long_is_left(monkeypatch):
    output, day = io.StringIO(), 86_400
    sink = ConsoleSink(Console(file=output, _environ={}))
    for second in range(1, day + 1):
        monkeypatch.setattr(time, "monotonic", lambda now=second: now)
        sink.send(Progress(second, day, 100 * second, second, [0.25], [], {}))
    lines = output.getvalue().splitlines()
    assert lines[:2] == [
        "Training 1/86,400: loss 0.2500",
        "Training 11/86,400: loss 0.2500, 100 samples/s, 23:59:49 left",
    ]
    assert day / 300 < len(lines) < day / 300 + 30
