"""`finetune`: one generator per class by masked fine-tuning, with many classes to each Ray Train worker."""

from dataclasses import asdict, replace
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from cgnc import text
from cgnc.classes import Target
from cgnc.errors import InputError
from cgnc.generators.generator import Generator
from cgnc.generators.rounds import in_round
from cgnc.training.recipe import Budget
from pipeline.io import folders, storage
from pipeline.io.claims import check_folder, claim, claim_folder
from pipeline.io.console import say_notes
from pipeline.io.options import configure, output_url
from pipeline.models.checked import Demands, check_surrogates, identities
from pipeline.models.generators import find_one, own_surrogates, read_generator
from pipeline.models.names import remember_models
from pipeline.runtime import resources
from pipeline.runtime.site import working_in
from pipeline.runtime.trainers import run_tasks
from pipeline.sources.listing import Data
from pipeline.training import longer, planning
from pipeline.training.target_photos import TargetPhotos, started
from pipeline.training.tasks import Setup, Task, Trial
from schemas.configs import FinetuneConfig

AUTO_RATIOS = (0.0, 0.2, 0.4)
"""The mask ratios that share a class's budget under --mask-ratio auto."""


def finetune(data: Data, out: storage.Location | None = None, **options: Any) -> dict[str, Any]:
    """Write `out`/generators/INDEX.safetensors for each class. One that fails stops no other."""
    config = configure(FinetuneConfig, options | {"out": out})
    url = output_url(config)
    if not config.generator:
        raise InputError("Give --generator: the parent's file, or the folder that train wrote.")
    parent = read_generator(parent_url := find_one(config.generator))
    own = parent.description
    preset = planning.preset_named(own.preset)
    mask = {} if config.mask_ratio in (None, "auto") else {"mask_ratio": config.mask_ratio}
    recipe = planning.changed_recipe(preset.finetune, config.recipe | mask)
    indices = own.classes.select(config.targets) if config.targets else own.targets
    prompts = own.own_prompts() | planning.prompts_by_index(own.classes, config.prompts)
    demands = Demands(own.classes, own.size, indices, tuple(prompts.items()))
    surrogates = check_surrogates(config.surrogates, demands) if config.surrogates else own_surrogates(parent_url, own)
    setup = planning.plan_setup(
        planning.TrainingData(data),
        config,
        recipe,
        surrogates,
        demands,
        planning.check_judge(config, surrogates, demands),
    )
    whole = Budget.from_options(config.steps, config.minutes) or preset.finetune_budget
    folder = storage.join(url, folders.PER_CLASS)
    stored = set(storage.names(folder))
    budgets = longer.budgets_up_to(url, "budget", whole) if stored else [whole]
    number = len(budgets) - 1
    settings = {
        "parent": parent.hash,
        "surrogates": identities(setup.surrogates)[0],
        "seed": config.seed,
        "recipe": asdict(recipe),
        "budget": asdict(budgets[0]),
        "data": setup.data_settings,
        "prompts": config.prompts,
        "validation_model": setup.judge and setup.judge.name,
        "target_photos": bool(config.target_photos) or None,
        # With steps, a class's training does not depend on the others, so more targets extend the output.
        "targets": sorted(indices) if whole.seconds else None,
    }
    missing = [own.target(index, prompts.get(index)) for index in indices if _file_name(index, number) not in stored]
    settings = settings if missing and not number else planning.with_stored_defaults(url, settings, config)
    check_folder(url, settings)
    shown = None
    if config.target_photos:
        if set(indices) <= set(own.targets):
            raise InputError("--target-photos is for targets that the parent lacks, and it has all of these.")
        if new := tuple(target.index for target in missing if target.index not in own.targets):
            shown = TargetPhotos.read(config.target_photos, preset, own.classes, new, own.size)
    if config.dry_run:
        parallel = config.parallel or resources.DEFAULT_WORKERS
        return {"classes": len(indices), "to do": len(missing), "budget": str(whole), "parallel": parallel}

    if missing:
        if not setup.survey.held_out and setup.judge:
            raise InputError("--mask-ratio auto needs held-out photos, and so at least 8 photos.")
        embeddings, pictures = _new_embeddings(parent, missing), shown.pictures(own, surrogates[0]) if shown else {}
        say_notes(setup.notes)
        with working_in(url, [parent_url, *setup.paths], config) as site:
            at_once = site.fit(config.parallel, len(indices)).count
            claim_folder(url, settings)
            longer.claim_round(url, budgets)
            remember_models(url, [model.spec for model in setup.surrogates])
            # A round's first run fixes the turns that share the time, so that a rerun on other nodes gives the same.
            turns = claim(folders.hidden(url, in_round("turns.json", number)), -(-len(indices) // at_once))
            ratios = AUTO_RATIOS if setup.judge else (recipe.mask_ratio,)
            tasks = []
            for target in missing:
                start, left, curve = (
                    partial(_child, parent_url, parent.hash, target, embeddings.get(target), setup),
                    whole,
                    [],
                )
                if target.index in pictures:
                    start = partial(started, start, {target.index: pictures[target.index]})
                if done := [one for one in range(number) if _file_name(target.index, one) in stored]:
                    file = storage.join(folder, _file_name(target.index, done[-1]))
                    start, left = (
                        partial(longer.continued, file, setup.surrogates),
                        whole.beyond(budgets[done[-1]]) or whole,
                    )
                    curve = read_generator(file).description.history
                files = (
                    folders.hidden(url, "checkpoints", _file_name(f"{target.index}-{one}", number)) for one in ratios
                )
                trials = [Trial(replace(recipe, mask_ratio=one), file) for one, file in zip(ratios, files)]
                name, result = f"{target.index} ({target.name})", storage.join(folder, _file_name(target.index, number))
                budget = left.split(turns).split(len(ratios), steps_too=True)
                tasks.append(Task(name, result, setup, start, trials, budget, earlier=curve))
            run_tasks(site, "finetune", url, tasks, config.parallel, False, config.verbose)
        for task in tasks[:20]:
            planning.warn_if_stuck(read_generator(task.result).description)
    return {"generators": storage.redacted(folder), "classes": len(indices), "trained now": len(missing)}


def _file_name(stem: object, number: int) -> str:
    return f"{stem}{in_round(folders.GENERATOR_SUFFIX, number)}"


def _new_embeddings(parent: Generator, targets: list[Target]) -> dict[Target, Tensor]:
    """Encode the prompts that the parent lacks here, so that no worker loads CLIP."""
    if not (new := [target for target in targets if not parent.description.has_target(target)]):
        return {}
    parent.network.require_text()
    return {target: row[None].clone() for target, row in zip(new, text.embed([target.prompt for target in new]))}


_read_parent = lru_cache(1)(read_generator)


def _child(parent_url: str, parent_hash: str, target: Target, embedding: Tensor | None, setup: Setup) -> Generator:
    child = _read_parent(parent_url, parent_hash).child(target, embedding)
    return longer.against(child, setup.surrogates, {"preset": child.description.preset, "seed": setup.seed})
