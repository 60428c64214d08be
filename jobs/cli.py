"""The `cgnc` command. Each subcommand calls the function of its name in `pipeline`, and prints the result."""

import os
import signal
import sys
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter
from pydantic import ValidationError

import pipeline
from cgnc.errors import InputError, JobError
from schemas import configs


def _version() -> str:
    from importlib.metadata import version  # Slow to import, and --help does not need it.

    return version("cgnc")


app = App(
    name="cgnc",
    help="Targeted adversarial datasets, for testing and hardening image classifiers.",
    version=_version,
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    help_format="plaintext",
)

FLAGS = Parameter(name="*")
Data = Annotated[list[str], Parameter(help="Shards, a folder of images, or Parquet: a path, URL, glob or brace range.")]
Dataset = Annotated[str, Parameter(help="The folder that generate or run wrote.")]
Out = Annotated[str, Parameter(help="Where to write: a path or a URL. The same command again resumes it.")]
Config = Annotated[str | None, Parameter(help="A TOML file with any of these options. Flags win over it.")]
_stopped_by = signal.SIGINT


@app.command(sort_key=0)
def demo(*, out: Out = "cgnc-demo", address: str | None = None) -> None:
    """Run the whole pipeline in a few minutes, on bundled photos."""
    _show_run(pipeline.demo(out, address=address))


@app.command(sort_key=1)
def run(data: Data, /, *, config: Config = None, options: Annotated[configs.RunConfig | None, FLAGS] = None) -> None:
    """Train, fine-tune, generate and report."""
    _show_run(pipeline.run(data, **_given(options, config)))


@app.command(sort_key=2)
def train(
    data: Data, /, *, config: Config = None, options: Annotated[configs.TrainConfig | None, FLAGS] = None
) -> None:
    """Train one generator for many targets."""
    _show(pipeline.train(data, **_given(options, config)))


@app.command(sort_key=3)
def finetune(
    data: Data, /, *, config: Config = None, options: Annotated[configs.FinetuneConfig | None, FLAGS] = None
) -> None:
    """Fine-tune one generator per class, with masks (MFT)."""
    _show(pipeline.finetune(data, **_given(options, config)))


@app.command(sort_key=4)
def generate(
    data: Data, /, *, config: Config = None, options: Annotated[configs.GenerateConfig | None, FLAGS] = None
) -> None:
    """Make adversarial samples, and score them on victims."""
    _show(pipeline.generate(data, **_given(options, config)))


@app.command(sort_key=5)
def evaluate(
    dataset: Dataset, /, *, config: Config = None, options: Annotated[configs.EvaluateConfig | None, FLAGS] = None
) -> None:
    """Add victims and defences to a dataset."""
    _show(pipeline.evaluate(dataset, **_given(options, config)))


@app.command(sort_key=6)
def stats(
    datasets: list[str],
    /,
    *,
    config: Config = None,
    options: Annotated[configs.StatsConfig | None, FLAGS] = None,
) -> None:
    """Success rates of one or more datasets, with 95% intervals."""
    settings = _configured(configs.StatsConfig, options, config)
    table = pipeline.stats(datasets, **_given(options, config))
    _show_table(table, settings.format)
    if not len(table):
        print("No rows: no victim has been scored (see evaluate), or the filters leave none.", file=sys.stderr)
    elif settings.format == "table" and not settings.compare:
        print(
            "\nsuccess (95% interval: low, high), top5 and fooling are shares of samples; clean_accuracy, of labelled."
        )
        if settings.exclude_already_target:
            print(
                "already_target counts the samples that are left out, since the clean photo was taken for the target."
            )
        for dataset in datasets:
            _show_headline(dataset, settings, title=dataset if len(datasets) > 1 else "")


@app.command(sort_key=7)
def sql(
    dataset: Dataset,
    query: str,
    /,
    *,
    config: Config = None,
    options: Annotated[configs.SqlConfig | None, FLAGS] = None,
) -> None:
    """Query sources, samples, transfers, skipped, classes and generators with DuckDB."""
    from pipeline.analysis.formats import render

    print(render(pipeline.sql(dataset, query), _configured(configs.SqlConfig, options, config).format))


@app.command(sort_key=8)
def report(
    dataset: Dataset, /, *, config: Config = None, options: Annotated[configs.ReportConfig | None, FLAGS] = None
) -> None:
    """Write one HTML page that works offline."""
    print(pipeline.report(dataset, **_given(options, config)))


@app.command(sort_key=9)
def export(
    dataset: Dataset,
    /,
    *,
    config: Config = None,
    options: Annotated[configs.ExportConfig | None, FLAGS] = None,
) -> None:
    """Write training data: WebDataset shards or an image folder."""
    _show(pipeline.export(dataset, **_given(options, config)))


@app.command(sort_key=10)
def verify(dataset: Dataset, /) -> None:
    """Check a dataset's files, counts, joins and bound."""
    faults = pipeline.verify(dataset)
    print("\n".join(faults) or "No faults.")
    if faults:
        sys.exit(1)


@app.command(sort_key=11)
def status(folder: str, /) -> None:
    """Show whether a job is running, finished or dead, from its files."""
    for job in pipeline.status(folder):
        print("{folder}: {command} {state}, {percent}%, {seconds_ago} s ago. {detail}".format(**job).strip())


@app.command(sort_key=12)
def pack(data: Data, /, *, config: Config = None, options: Annotated[configs.PackConfig | None, FLAGS] = None) -> None:
    """Turn any input into WebDataset shards."""
    _show(pipeline.pack(data, **_given(options, config)))


@app.command(name="import", sort_key=13)
def import_checkpoint(
    checkpoint: str,
    /,
    *,
    config: Config = None,
    options: Annotated[configs.ImportConfig | None, FLAGS] = None,
) -> None:
    """Turn a checkpoint of the CGNC authors into a generator."""
    _show(pipeline.import_checkpoint(checkpoint, **_given(options, config)))


@app.command(sort_key=14)
def reproduce(
    table: str,
    /,
    *,
    config: Config = None,
    options: Annotated[configs.ReproduceConfig | None, FLAGS] = None,
) -> None:
    """Measure a table of the paper again.

    TABLE is multi-target, single-target, robust, ablation, defences, cross-domain or class-count.
    """
    from pipeline.analysis.formats import RATES, render

    format = _configured(configs.ReproduceConfig, options, config).format
    result = pipeline.reproduce(table, **_given(options, config))
    print(render(result.table, format, RATES | {"published"}))
    print("", *result.notes, sep="\n", file=sys.stdout if format in ("table", "markdown") else sys.stderr)


def _given(options: configs.Options | None, config: str | None) -> dict[str, Any]:
    return {"config": config} | ({name: getattr(options, name) for name in options.model_fields_set} if options else {})


def _configured[C: configs.Options](kind: type[C], options: C | None, config: str | None) -> C:
    from pipeline.settings import configure

    return configure(kind, _given(options, config))


def _show(result: dict[str, Any], indent: str = "") -> None:
    for name, value in result.items():
        if isinstance(value, dict):
            print(f"{indent}{name}:")
            _show(value, indent + "  ")
        else:
            print(f"{indent}{name}: {', '.join(map(str, value)) if isinstance(value, list) else value}")


def _show_table(table: Any, format: str) -> None:
    from pipeline.analysis.formats import RATES, render

    if format not in ("json", "csv") and "top5" in table.column_names and table["top5"].null_count == len(table):
        table = table.drop_columns("top5")
    print(render(table, format, RATES))


def _show_headline(dataset: str, settings: configs.StatsConfig | None = None, title: str = "") -> None:
    from pipeline.analysis.headline import headline, headline_text
    from pipeline.dataset.layout import Dataset

    if text := headline_text(headline(Dataset.open(dataset), settings)):
        print(f"\n{title}\n{text}" if title else f"\n{text}")


def _show_run(result: dict[str, Any]) -> None:
    if "report" not in result:  # A dry run.
        _show(result)
        return
    dataset = result["generate"]["dataset"]
    if len(table := pipeline.stats(dataset, by="victim,kind")):
        _show_table(table, "table")
    _show_headline(dataset)
    _show({"Dataset": dataset, "Report": result["report"]})


def _terminate(*_: object) -> None:
    """End as on Ctrl-C, so that workers are stopped and temporary folders removed."""
    global _stopped_by
    _stopped_by = signal.SIGTERM
    # While it trains, Ray Train has a handler of its own for Ctrl-C, which stops its workers.
    interrupt = signal.getsignal(signal.SIGINT)
    (interrupt if callable(interrupt) else signal.default_int_handler)(signal.SIGINT, None)


def main() -> None:
    # A thread of Ray's that outlives an interrupted job must not start a new, default Ray.
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    signal.signal(signal.SIGTERM, _terminate)
    try:
        app(sys.argv[1:], exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except CycloptsError as error:
        from pipeline.settings import explain

        cause = error.__cause__
        _fail(explain(cause, "option") if isinstance(cause, ValidationError) else str(error), 2)
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except InputError as error:
        _fail(str(error), 2)
    except KeyboardInterrupt:
        _fail("Interrupted. Run the same command again to go on.", 128 + _stopped_by)
    except Exception as error:
        # Storage and its credentials are the user's to fix. Anything else is our bug, and keeps its traceback.
        if not isinstance(error, JobError | OSError) and "botocore" not in type(error).__module__:
            raise
        _fail(str(error), 1)


def _fail(message: str, code: int) -> None:
    from pipeline.storage import redacted

    print(f"cgnc: {redacted(message)}", file=sys.stderr)
    sys.exit(code)
