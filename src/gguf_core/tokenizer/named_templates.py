"""Files converted from Mistral's own format hold only the name of a chat template that is built into llama.cpp."""

from string import Template

# `opened` is the turn of the user that starts with the system prompt, in the versions that have no markers for it.
_MISTRAL = Template(
    "{{ bos_token }}"
    "{% set system = messages | selectattr('role', '==', 'system') | map(attribute='content') | join('\\n\\n') %}"
    "{% set turns = namespace(seen=0, all=messages | selectattr('role', '==', 'user') | list | length) %}"
    "{% if system and not $opened %}{{ '[SYSTEM_PROMPT]$space' + system + '[/SYSTEM_PROMPT]' }}{% endif %}"
    "{% for message in messages %}"
    "{% if message.role == 'user' %}{% set turns.seen = turns.seen + 1 %}"
    "{{ '$gap[INST]$space' + (system + '\\n\\n' if system and turns.seen == $opened else '') }}"
    "{{ message.content + '$gap[/INST]' }}"
    "{% elif message.role != 'system' %}{{ '$space' + message.content + eos_token }}{% endif %}"
    "{% endfor %}"
)
NAMED = {
    "mistral-v1": _MISTRAL.substitute(gap=" ", space=" ", opened=1),
    "mistral-v3": _MISTRAL.substitute(gap="", space=" ", opened="turns.all"),
    "mistral-v3-tekken": _MISTRAL.substitute(gap="", space="", opened="turns.all"),
    "mistral-v7": _MISTRAL.substitute(gap="", space=" ", opened=0),
    "mistral-v7-tekken": _MISTRAL.substitute(gap="", space="", opened=0),
}
