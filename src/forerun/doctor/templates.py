"""The chat templates that a drafter may have been trained with."""

from forerun.doctor.fit import Subject

# Trainers of Medusa and EAGLE heads often apply one of these, whatever the model's own is.
_COMMON = {
    "Vicuna's template": (
        "{{ bos_token }}{% for m in messages %}{{ m.role | upper }}: {{ m.content }} {% endfor %}"
        "ASSISTANT:"
    ),
    "Llama 2's template": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }} "
        "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
    ),
}


def other_templates(subject: Subject, in_use: str | None) -> dict[str, str | None]:
    """The sources of the templates not in use, by label. None leaves a prompt as it is."""
    found: dict[str | None, str] = {}
    for label, source in (subject.templates | _COMMON).items():
        found.setdefault(source, label)
    found[None] = "no template"
    return {label: source for source, label in found.items() if source != in_use}
