"""Files converted from Mistral's own format hold only the name of a chat template that is built into llama.cpp."""


def _mistral(opening: str, closing: str, space: str, has_system_markers: bool = False) -> str:
    """Without markers of its own, the system prompt opens the next user's turn."""
    system = "'[SYSTEM_PROMPT]" + space + "' + message.content + '[/SYSTEM_PROMPT]'"
    return (
        "{{ bos_token }}{% set held = namespace(text='') %}{% for message in messages %}"
        "{% if message.role == 'system' %}"
        + ("{{ " + system + " }}" if has_system_markers else "{% set held.text = message.content + '\\n\\n' %}")
        + "{% elif message.role == 'user' %}"
        "{{ '" + opening + space + "' + held.text + message.content + '" + closing + "' }}{% set held.text = '' %}"
        "{% else %}{{ '" + space + "' + message.content + eos_token }}{% endif %}{% endfor %}"
    )


NAMED = {
    "mistral-v1": _mistral(" [INST]", " [/INST]", " "),
    "mistral-v3": _mistral("[INST]", "[/INST]", " "),
    "mistral-v3-tekken": _mistral("[INST]", "[/INST]", ""),
    "mistral-v7": _mistral("[INST]", "[/INST]", " ", has_system_markers=True),
    "mistral-v7-tekken": _mistral("[INST]", "[/INST]", "", has_system_markers=True),
}
