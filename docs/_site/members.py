"""Griffe extensions that choose which members of a class the API reference shows."""

from griffe import Alias, Extension


class HideInstanceAttributes(Extension):
    """Drop each attribute that `__init__` assigns and that has no docstring."""

    def on_class_members(self, *, cls, **_):
        if (init := cls.members.get("__init__")) is None:
            return
        for name, member in list(cls.members.items()):
            in_init = member is not init and init.lineno <= member.lineno <= init.endlineno
            if in_init and not member.docstring:
                del cls.members[name]


class ShowMembersOfHiddenBases(Extension):
    """Show what a class inherits from a base that has no entry of its own."""

    def on_package(self, *, pkg, **_):
        modules = list(submodules(pkg))
        exported = {str(name) for module in modules for name in module.exports or ()}
        for cls in (each for module in modules for each in module.classes.values()):
            if cls.is_alias or cls.name not in exported:
                continue
            for base in cls.mro():
                if base.name in exported or base.name == "ParallelLayer":  # which is internal
                    break
                for name, member in base.members.items():
                    if name not in cls.members and member.docstring:
                        cls.set_member(name, Alias(name, member))


class HideClassVariablesInSignatures(Extension):
    """Griffe takes a bare `ClassVar` of a dataclass for an argument, and shows private fields."""

    def on_package(self, *, pkg, **_):
        for module in submodules(pkg):
            for cls in module.classes.values():
                if not cls.is_alias and (init := cls.members.get("__init__")):
                    for each in list(init.parameters):
                        if each.name.startswith("_") or str(each.annotation) == "ClassVar":
                            del init.parameters[each.name]


def submodules(module):
    yield module
    for each in module.modules.values():
        if not each.is_alias:
            yield from submodules(each)
