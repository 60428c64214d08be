"""The `cgnc` command. Each subcommand calls the function of its name in `pipeline`, and prints the result."""

import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import nullcontext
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
    suppress_keyboard_interrupt=False,
)

FLAGS = Parameter(name="*")
Verbose = Annotated[bool, Parameter(help="Print the workers' logs, and the traceback of any error.")]
Checkpoint = Annotated[str, Parameter(name="CHECKPOINT", help="A .pth file. --out is the .safetensors file to write.")]
Data = Annotated[
    list[str], Parameter(name="DATA", help="Shards, a folder of images, or Parquet: a path, URL, glob or brace range.")
]
Dataset = Annotated[str, Parameter(name="DATASET", help="The folder that generate or run wrote.")]
Models = Annotated[
    list[str], Parameter(name="MODEL", help="timm names, transformers:ORG/REPO, or .onnx, .pt2 or .toml files.")
]
Model = Annotated[str, Parameter(name="MODEL", help="A timm name, transformers:ORG/REPO, or a .pt2 or .toml file.")]
Out = Annotated[str, Parameter(help="Where to write: a path or a URL. The same command again resumes it.")]
Config = Annotated[str | None, Parameter(help="A TOML file with any of these options. Flags win over it.")]
_ORDER_IN_HELP = """demo audit harden run train finetune generate evaluate stats sql report export
    describe verify status doctor pack import reproduce"""
_GATE_FAILURES = {
    "failed": ("A transfer success is above --fail-above.", 3),
    "inconclusive": ("The audit is inconclusive, so it cannot pass --fail-above.", 4),
}
_MOST_SECONDS_TO_STOP = 25
_stopped_by = signal.SIGINT


def _add_command[C: configs.Options](
    name: str, summary: str, argument: Any, kind: type[C], show: Callable[[Any], None], function: str | None = None
) -> None:
    """A command that passes its one argument and its flags to a function of `pipeline`, and shows the result."""

    def command(given: Any, /, *, config: Config = None, options: C | None = None) -> None:
        show(_call(function or name, given, _given(options, config), issubclass(kind, configs.RayOptions)))

    command.__annotations__ = {"given": argument, "config": Config, "options": Annotated[kind | None, FLAGS]}
    app.command(command, name=name, help=summary)


def _call(name: str, argument: Any, options: dict[str, Any], uses_ray: bool) -> Any:
    """Import a function of `pipeline`, which takes seconds, and call it. An embedded Ray gets ready meanwhile."""
    from pipeline.runtime import embedded

    has_no_use = options.get("dry_run") or options.get("address") or os.environ.get("RAY_ADDRESS")
    prepares = uses_ray and embedded.FORKS_WORKERS and not has_no_use
    with embedded.prepared(needs_timm=options.get("victims") != ["none"]) if prepares else nullcontext():
        # The imports make many objects that last. Looking for garbage among them would take over a second in all.
        gc.disable()
        function = getattr(pipeline, name)
        gc.freeze()
        gc.enable()
        return function(argument, **options)


def demo(*, out: Out = "cgnc-demo", address: str | None = None, device: str = "auto", verbose: Verbose = False) -> None:
    """Run the whole pipeline in a few minutes, on bundled photos."""
    _show_run(pipeline.demo(out, address=address, device=device, verbose=verbose))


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
            "\nsuccess (95% interval: low, high), top5 and fooling are shares of samples; the accuracies, of labelled."
        )
        if settings.exclude_already_target:
            print(
                "already_target counts the samples that are left out, since the clean photo was taken for the target."
            )
        for dataset in datasets:
            _show_headline(dataset, settings, title=dataset if len(datasets) > 1 else "")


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


def describe(generator: str, /, *, verbose: Verbose = False) -> None:
    """Show a generator's targets, bound, surrogates and training. GENERATOR is its file, or a folder that has one."""
    _show(pipeline.describe(generator))


def verify(dataset: Dataset, /, *, verbose: Verbose = False) -> None:
    """Check a dataset's files, counts, joins and bound."""
    faults = pipeline.verify(dataset)
    print("\n".join(faults) or "No faults.")
    if faults:
        sys.exit(1)


def status(folder: str, /, *, verbose: Verbose = False) -> None:
    """Show whether a job is running, finished or dead, from its files."""
    for job in pipeline.status(folder):
        print("{folder}: {command} {state}, {percent}%, {seconds_ago} s ago. {detail}".format(**job).strip())


def doctor(*, config: Config = None, options: Annotated[configs.DoctorConfig | None, FLAGS] = None) -> None:
    """Check an installation or a cluster: versions, devices, a training step, a batch of samples, and --out."""
    found = pipeline.doctor(**_given(options, config))
    _show(found["nodes"])
    print("\nTo fix:" if found["faults"] else "\nNothing to fix.", *found["faults"], sep="\n  ")
    if found["faults"]:
        sys.exit(1)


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
    format = _configured(configs.ReproduceConfig, options, config).format
    result = pipeline.reproduce(table, **_given(options, config))
    _show_table(result.table, format)
    print("", *result.notes, sep="\n", file=sys.stdout if format in ("table", "markdown") else sys.stderr)


def _given(options: configs.Options | None, config: str | None) -> dict[str, Any]:
    return {"config": config} | ({name: getattr(options, name) for name in options.model_fields_set} if options else {})


def _configured[C: configs.Options](kind: type[C], options: C | None, config: str | None) -> C:
    from pipeline.io.options import configure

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
    if "report" in result:  # A dry run has none.
        dataset = result["generate"]["dataset"]
        if len(table := pipeline.stats(dataset, by="victim,kind")):
            _show_table(table, "table")
        _show_headline(dataset)
        result = {"Dataset": dataset, "Report": result["report"]}
    _show(result)


def _show_rows(rows: list[dict[str, Any]]) -> None:
    import pyarrow as pa

    _show_table(pa.table({name: [row.get(name) for row in rows] for name in max(rows, key=len)}), "table")


def _show_hardened(result: dict[str, Any]) -> None:
    if "rows" in result:  # A dry run has none.
        _show_rows(result["rows"])
        result = {"\nModel": result["model"], "Report": result["report"]}
    _show(result)


def _show_audit(result: dict[str, Any]) -> None:
    if "report" not in result:  # A dry run has none.
        _show(result)
        return
    from pipeline.io.escaping import one_line

    _show_rows(result["rows"])
    for victim, sentences in result["verdicts"].items():
        print(f"\n{one_line(victim)}", *(f"  {one_line(sentence)}" for sentence in sentences), sep="\n")
    print(f"\nReport: {result['report']}")
    if result["gate"] in _GATE_FAILURES:
        message, code = _GATE_FAILURES[result["gate"]]
        print(f"cgnc: {message}", file=sys.stderr)
        sys.exit(code)


def _terminate(*_: object) -> None:
    """End as on Ctrl-C, so that workers are stopped and temporary folders removed."""
    global _stopped_by
    _stopped_by = signal.SIGTERM
    # A scheduler signals Ray's own processes too. Ray Train would then wait for them for ever.
    last_resort = threading.Timer(_MOST_SECONDS_TO_STOP, os._exit, [128 + signal.SIGTERM])
    last_resort.daemon = True
    last_resort.start()
    # While it trains, Ray Train has a handler of its own for Ctrl-C, which stops its workers.
    interrupt = signal.getsignal(signal.SIGINT)
    (interrupt if callable(interrupt) else signal.default_int_handler)(signal.SIGINT, None)


app.command(demo)
_add_command("audit", "Find out how easily your own models are fooled.", Models, configs.AuditConfig, _show_audit)
_add_command("harden", "Make a model harder to fool, and test the result.", Model, configs.HardenConfig, _show_hardened)
_add_command("run", "Train, fine-tune, generate and report.", Data, configs.RunConfig, _show_run)
_add_command("train", "Train one generator for many targets.", Data, configs.TrainConfig, _show)
_add_command("finetune", "Fine-tune one generator per class, with masks (MFT).", Data, configs.FinetuneConfig, _show)
_add_command("generate", "Make adversarial samples, and score them on victims.", Data, configs.GenerateConfig, _show)
_add_command("evaluate", "Add victims and defences to a dataset.", Dataset, configs.EvaluateConfig, _show)
_add_command("report", "Write one HTML page that works offline.", Dataset, configs.ReportConfig, print)
_add_command("export", "Write training data, as shards or an image folder.", Dataset, configs.ExportConfig, _show)
_add_command("pack", "Turn any input into WebDataset shards.", Data, configs.PackConfig, _show)
_add_command(
    "import",
    "Turn a checkpoint of the CGNC authors into a generator.",
    Checkpoint,
    configs.ImportConfig,
    _show,
    "import_checkpoint",
)
for _function in (stats, sql, describe, verify, status, doctor, reproduce):
    app.command(_function)
for _place, _name in enumerate(_ORDER_IN_HELP.split()):
    app[_name].sort_key = _place


def main() -> None:
    # A thread of Ray's that outlives an interrupted job must not start a new, default Ray.
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    signal.signal(signal.SIGTERM, _terminate)
    try:
        app(sys.argv[1:], exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except CycloptsError as error:
        from pipeline.io.options import explain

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
    from pipeline.io.storage import redacted

    if "--verbose" in sys.argv:
        print(redacted(traceback.format_exc()), file=sys.stderr)
    print(f"cgnc: {redacted(message)}", file=sys.stderr)
    sys.exit(code)
