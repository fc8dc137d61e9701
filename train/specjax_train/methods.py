"""What each method trains. Its recipe is in `recipes.RECIPES`, which loads without Flax."""

from specjax_train.blocks import BlockTask
from specjax_train.memory import MemoryTask
from specjax_train.task import Task

TASKS: dict[str, type[Task]] = {"hspec": BlockTask, "dflash": BlockTask, "memory": MemoryTask}
