"""A Griffe extension that keeps the layers' working attributes out of the API reference."""

from griffe import Extension


class HideInstanceAttributes(Extension):
    """Drop each attribute that `__init__` assigns and that has no docstring."""

    def on_class_members(self, *, cls, **_):
        if (init := cls.members.get("__init__")) is None:
            return
        for name, member in list(cls.members.items()):
            in_init = member is not init and init.lineno <= member.lineno <= init.endlineno
            if in_init and not member.docstring:
                del cls.members[name]
