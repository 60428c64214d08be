import sys
import tomllib

import pytest

from cgnc.errors import InputError
from jobs.cli import main
from pipeline.io import storage
from pipeline.io.claims import claim
from pipeline.io.options import configure
from schemas.configs import TrainConfig
from tests.support import RESNET, ROOT, cgnc, free_port, write


@pytest.fixture
def cli(capsys, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr("signal.signal", lambda *_: None)
        monkeypatch.setattr("gc.freeze", lambda: None)
        monkeypatch.setattr(sys, "argv", ["cgnc", *map(str, arguments)])
        monkeypatch.setattr("pipeline.runtime.connection.Connection.start", lambda *_: pytest.fail("Ray was started"))
        try:
            main()
        except SystemExit as exit:
            return exit.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train nowhere --out OUT", "nowhere does not exist"),
        ("train DATA --out OUT --surrogates resnot18", "timm has no model 'resnot18'"),
        (f"train DATA --out OUT --surrogates {RESNET} --targets crane", "ambiguous"),
        ("train DATA --out OUT --preset slow", "no preset 'slow'"),
        ("train DATA --out OUT --eps 0.06", "eps"),
        ("train DATA --out OUT --steps 0", "The option steps cannot be '0'"),
        ("train DATA --out OUT --steps 5 --minutes 1", "not both"),
        ("train DATA --out OUT --recipe.bach 4", "Did you mean 'batch'"),
        ("train DATA --out OUT --config none.toml", "There is no file"),
        (f"train DATA --out OUT --surrogates {RESNET} --preset ttp --targets fig", "the data has none of fig"),
        (f"run DATA --out OUT --surrogates {RESNET} --victims nope", "timm has no model 'nope'"),
        (f"run DATA --out OUT --surrogates {RESNET} --victims none --eval-data nowhere", "nowhere does not exist"),
        ("generate DATA --out OUT", "Give --generator"),
        ("generate DATA --out OUT --generator GENERATOR --targets fig", "No generator was trained for fig"),
        ("generate DATA --out s3://absent/x --generator GENERATOR", "The bucket absent does not exist"),
        ("finetune DATA --out OUT --generator DATA", "holds no generator"),
        ("stats DATA", "There is no dataset"),
        ("evaluate DATA --defences jpg75", "no defence 'jpg75'"),
    ],
)
def test_a_mistake_is_one_message_before_ray_starts(cli, inputs, tmp_path, proxy, arguments, message):
    names = {"DATA": inputs / "shards", "OUT": tmp_path / "out", "GENERATOR": inputs / "parent.safetensors"}
    code, out, err = cli(*(names.get(word, word) for word in arguments.split()))
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err
    assert not (tmp_path / "out").exists()


def test_an_address_with_no_cluster_is_refused_at_once(inputs, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    options = ["--generator", inputs / "child.safetensors", "--victims", "none", "--address", address]
    done = cgnc("generate", inputs / "shards", "--out", tmp_path, *options, code=2)
    assert done.stderr.startswith(f"cgnc: No Ray cluster takes this job at {address}")


def test_the_version_is_the_packages(cli):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert cli("--version") == (0, f"{project['version']}\n", "")


def test_results_go_to_stdout(cli, dataset):
    assert cli("verify", dataset) == (0, "No faults.\n", "")
    assert cli("sql", dataset, "SELECT count(*) AS n FROM samples", "--format", "csv") == (0, "n\n38\n", "")
    assert "generate finished, 100.0%" in cli("status", dataset)[1]
    assert cli("stats", dataset, "--by", "victim")[1].splitlines()[3].split()[:3] == [RESNET, "yes", "38"]
    headline = cli("stats", dataset)[1].partition("Black-box targeted success")[2]
    assert "resnet18.a1_in1k (multi-target, eps 16)" in headline and "resnet18.a1_in1k (fine-tuned, eps 16)" in headline


def test_flags_win_over_a_table_and_that_over_the_top_level(tmp_path):
    text = (
        '\ufeffeps = 4\r\nseed = 1\r\nminutes = 2\r\nvictims = "x"\r\n[train]\r\neps = 8\r\ntargets = [150, "fig"]\r\n'
    )
    config = configure(TrainConfig, {"config": write(tmp_path / "a.toml", text), "steps": 5})
    assert (config.eps, config.seed, config.steps, config.minutes, config.targets) == (8, 1, 5, None, ["#150", "fig"])
    with pytest.raises(InputError, match="Did you mean 'steps'"):
        configure(TrainConfig, {"config": write(tmp_path / "b.toml", "setps = 3")})


def test_recipes_are_merged_field_by_field(tmp_path):
    text = "recipe = { batch = 4, warp = 0 }\n[train]\nrecipe = { learning-rate = 0.5, warp = 0.1 }"
    config = configure(TrainConfig, {"config": write(tmp_path / "a.toml", text), "recipe": {"batch": 2}})
    assert config.recipe == {"batch": 2, "warp": 0.1, "learning_rate": 0.5}


def test_one_config_serves_every_command(cli, dataset, inputs, tmp_path):
    text = f'surrogates = "{RESNET}"\nformat = "csv"\nout = "{tmp_path}/shards"\n[report]\nout = "{tmp_path}/a.html"'
    config = ["--config", write(tmp_path / "a.toml", text)]
    generator = ["--generator", inputs / "child.safetensors", "--victims", "none"]
    assert cli("generate", inputs / "shards", *generator, "--dry-run", *config)[0] == 0
    assert cli("stats", dataset, "--by", "none", *config)[1].startswith("is_surrogate,samples,")
    assert cli("export", dataset, *config)[0] == cli("report", dataset, *config)[0] == 0
    assert (tmp_path / "shards/_info.json").exists() and (tmp_path / "a.html").exists()
    assert cli("export", dataset)[::2] == (2, "cgnc: Give --out, or `out` in the config file.\n")


@pytest.mark.parametrize("line", ["eps = true", "targets = [true]", "recipe = { batch = true }"])
def test_a_switch_is_no_number(cli, inputs, tmp_path, line):
    code, _, err = cli("train", inputs / "shards", "--out", tmp_path, "--config", write(tmp_path / "a.toml", line))
    assert code == 2 and "not a switch" in err


def test_the_first_writer_of_a_file_wins(place):
    url = f"{place}/a/b.json"
    assert sum(storage.in_parallel(lambda n: storage.publish(url, b"%d" % n, replace=False), range(8))) == 1
    assert claim(url, 99) == storage.read_json(url) != 99
    assert storage.names(f"{place}/a") == ["b.json"]


def test_credentials_are_cut_from_messages():
    assert (
        storage.redacted("see sftp://me:pw@host/a and https://h/a.tar?X-Amz-Signature=1 too")
        == "see sftp://host/a and https://h/a.tar too"
    )
