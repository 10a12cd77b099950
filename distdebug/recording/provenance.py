"""Where a recording came from: what a repro needs in order to run the job again."""

from dataclasses import dataclass, field

from distdebug.recording import events as ev


@dataclass
class Command:
    recipe: ev.Recipe
    ranks: tuple[int, ...] = ()
    cut_short: bool = False
    launched: bool = False
    """Whether the ranks were started for this command."""


@dataclass
class Provenance:
    configured: ev.Configured | None = None
    earlier: list[ev.Configured] = field(default_factory=list)
    """How the job was configured before each restart."""
    commands: list[Command] = field(default_factory=list)
    """What the ranks have run since their processes were started."""
    modules: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)

    def add(self, event: ev.Event) -> None:
        match event:
            case ev.Configured():
                self.earlier += filter(None, [self.configured])
                self.configured = event
            case ev.Imported():
                self.modules.update(event.modules)
                self.versions.update(event.versions)
            case ev.RunStarted():
                if event.fresh:
                    self.commands = []
                if event.recipe:
                    self.commands.append(Command(event.recipe, event.ranks, launched=event.fresh))
            case ev.RecipeAdded():
                self.commands.append(Command(event.recipe))
            case ev.Interrupted(midway=True):
                for command in [each for each in self.commands if each.recipe.kind != "push"][-1:]:
                    command.cut_short = True
