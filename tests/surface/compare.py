"""Find what a program that was written against one surface would trip over in another."""

import ast


def read(file):
    return dict(line.split(": ", 1) for line in file.read_text().splitlines())


def breaks(released, current):
    """Yield a message for each line of `released` that `current` does not honour."""
    for name, old in released.items():
        if (new := current.get(name)) is None:
            yield f"{name} is gone."
        elif not honours(old, new):
            yield f"{name} has changed\n  from {old}\n  to   {new}"


def honours(old, new):
    kind = old.partition("(")[0]
    if old == new or kind != new.partition("(")[0]:
        return old == new
    rule = {"flag": takes_same_values, "program": requires_no_more}.get(kind, takes_same_calls)
    return rule(*(ast.parse(f"def {text}: ...").body[0].args for text in (old, new)))


def defaults(arguments):
    """Map each named argument to its default, or to None if it has none."""
    positional = [*arguments.posonlyargs, *arguments.args]
    values = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    pairs = zip([*positional, *arguments.kwonlyargs], values + arguments.kw_defaults, strict=True)
    return {argument.arg: value and ast.unparse(value) for argument, value in pairs}


def takes_same_calls(old, new):
    before, after = defaults(old), defaults(new)
    places, new_places = ([a.arg for a in each.posonlyargs + each.args] for each in (old, new))
    keywords, new_keywords = ({a.arg for a in each.args + each.kwonlyargs} for each in (old, new))
    return (
        places == (new_places if old.vararg else new_places[: len(places)])
        and keywords <= new_keywords
        and all(default in (None, after[name]) for name, default in before.items())
        and all(default or name in before for name, default in after.items())
        and bool(new.vararg or not old.vararg)
        and bool(new.kwarg or not old.kwarg)
    )


def takes_same_values(old, new):
    before, after = defaults(old), defaults(new)
    choices, new_choices = (ast.literal_eval(d.pop("choices", "None")) for d in (before, after))
    no_fewer = new_choices is None or (choices is not None and set(choices) <= set(new_choices))
    return before == after and no_fewer


def requires_no_more(old, new):
    before, after = (set(ast.literal_eval(defaults(each)["required"])) for each in (old, new))
    return after <= before
